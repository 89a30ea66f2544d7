//! `%%px`.

use serde_json::json;
use tpukernel_wire::protocol::{Json, Query};

use super::magic::Magic;
use crate::flags::{Running, Showing};
use crate::front_end::{Answer, InNotebook, Outcome};
use crate::invocation::Invocation;
use crate::session::NOBODY_IS_FREE;
use crate::settings::Settings;
use crate::{follow, pip_files, split};

/// Run the cell on every host, and show equal output once, labelled with its ranks
#[derive(Default, clap::Parser)]
pub struct Px {
    #[command(flatten)]
    running: Running,
    #[command(flatten)]
    showing: Showing,
    /// Also run the cell in the notebook, if it is a Python kernel
    #[arg(long)]
    local: bool,
    /// Run at the running cell's next boundary, with its loop's variables, and let the loop go on
    #[arg(long)]
    now: bool,
    /// Draw these numbers at each pass of the loop that sets them, such as loss,metrics['accuracy']
    #[arg(long, value_name = "NAME,...", num_args = 1..)]
    plot: Vec<String>,
}

impl Magic for Px {
    const NAME: &str = "%%px";

    fn can_run_aside(&self) -> bool {
        self.now
    }

    fn needs_variables(&self) -> Option<&'static str> {
        self.local.then_some("--local").or(self.showing.needs_variables())
    }

    fn targets(&self) -> Option<String> {
        self.running.hosts.targets.clone()
    }

    async fn run(self, invocation: &Invocation, code: String) -> Outcome {
        let plot = split::names(&self.plot).into_iter().map(|name| name.trim().into()).collect();
        let settings = Settings { now: self.now, plot, ..self.showing.over(self.running.over(invocation.settings())) };
        if is_help(&code) && !invocation.is_method {
            return help(invocation, code.trim(), settings.targets).await;
        }
        if !self.now {
            pip_files::send(invocation, &code, settings.targets.clone()).await?;
        }
        let in_notebook = InNotebook { out: self.showing.out, local: self.local.then(|| code.clone()) };
        follow::run_code(invocation, code, &settings, in_notebook).await
    }
}

/// As `%%px` with no flags.
pub async fn run_plain_cell(invocation: &Invocation, code: String) -> Outcome {
    Px::default().run(invocation, code).await
}

/// Whether the code is only `name?`, which a host answers without running a cell.
pub fn is_help(code: &str) -> bool {
    let (line, name) = (code.trim(), code.trim().trim_matches('?'));
    let is_part = |character: char| character.is_alphanumeric() || "_.*%".contains(character);
    name.len() < line.len() && !name.is_empty() && name.chars().all(is_part)
}

async fn help(invocation: &Invocation, question: &str, targets: Option<String>) -> Outcome {
    invocation.link().await?;
    let query = Query { msg_type: "help".into(), content: Json::of(&json!({"code": question})) };
    match invocation.unless_interrupted(invocation.session.query(targets, query)).await? {
        Some(answer) => match answer.parse::<String>() {
            Some(text) => invocation.print(text),
            None => invocation.front_end.page(answer),
        },
        None => invocation.warn(NOBODY_IS_FREE),
    }
    Ok(Answer::Nothing {})
}
