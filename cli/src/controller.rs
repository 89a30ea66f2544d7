//! `tpukernel controller`.

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tpukernel_base::Result;
use tpukernel_controller::{Errand, HostNews, Input, Platform};
use tpukernel_deploy::notify::Notifier;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// In a pod: learn why hosts go away from the pods with these labels
    #[arg(long, value_name = "SELECTOR")]
    watch_pods: Option<String>,
    #[command(flatten)]
    controller: tpukernel_serve::controller::Args,
}

async fn run_errands(mut errands: UnboundedReceiver<Errand>, inputs: UnboundedSender<Input>) {
    let posts = inputs.clone();
    let notifier = Notifier::start(move |posted| drop(posts.send(Input::Posted(posted))));
    while let Some(errand) = errands.recv().await {
        match errand {
            Errand::Notify { url, event, text } => notifier.send(url, event, text),
            Errand::ScaleDown(sets) => {
                let inputs = inputs.clone();
                tokio::spawn(
                    async move { inputs.send(Input::Released(tpukernel_k8s::scale_down(&sets).await)).is_ok() },
                );
            }
            Errand::Store(_) => {}
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let ((sender, inputs), (errands, asked)) = (unbounded_channel(), unbounded_channel());
    tokio::spawn(run_errands(asked, sender.clone()));
    if let Some(selector) = args.watch_pods {
        let pass_on = move |rank, reason, gone| _ = sender.send(Input::News(HostNews { rank, reason, gone }));
        tokio::spawn(tpukernel_k8s::watch_pods(selector, pass_on));
    }
    tpukernel_serve::controller::run(args.controller, Platform { inputs, errands }).await
}
