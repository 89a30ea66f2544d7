//! Posting notifications, as JSON that a Slack webhook takes as it is. The URL is a secret, so no error quotes it.

use std::time::Duration;

use reqwest::{StatusCode, Url};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tpukernel_base::text::count;
use tpukernel_base::{Error, Result};

/// So many go at once, a second apart as Slack asks. After them one goes each minute, with all that has come.
const BURST: u32 = 10;
const PAUSE: Duration = Duration::from_secs(1);
const SLOW_PAUSE: Duration = Duration::from_secs(60);
const MOST_WAITING: usize = 1000;
const MOST_TOGETHER: usize = 10;
const LONGEST_TEXT: usize = 1500;
const TRIES: u32 = 4;
const PATIENCE: Duration = Duration::from_secs(15);

/// Reads `--notify`. Its error must not go through clap, which would quote the value.
pub fn check_url(text: &str) -> Result<()> {
    match Url::parse(text) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(()),
        _ => Err(Error::usage("--notify takes a URL that starts with https:// or http://")),
    }
}

struct Notification {
    url: String,
    event: &'static str,
    text: String,
}

pub struct Notifier {
    queue: Sender<Notification>,
    task: JoinHandle<()>,
}

impl Notifier {
    /// `report` hears how each post has ended.
    pub fn start(report: impl Fn(Result<()>) + Send + 'static) -> Self {
        let (queue, waiting) = mpsc::channel(MOST_WAITING);
        Self { queue, task: tokio::spawn(keep_posting(waiting, post, report)) }
    }

    /// It never waits.
    pub fn send(&self, url: String, event: &'static str, text: String) {
        drop(self.queue.try_send(Notification { url, event, text }));
    }

    /// Gives what waits a little time to go.
    pub async fn finish(self) {
        drop(self.queue);
        drop(timeout(PATIENCE, self.task).await);
    }
}

/// Slack reads these three as links and mentions.
fn as_text(text: &str) -> String {
    format!("{text:.LONGEST_TEXT$}").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

async fn keep_posting<F: Future<Output = Result<()>>>(
    mut waiting: Receiver<Notification>,
    post: impl Fn(String, serde_json::Value) -> F,
    report: impl Fn(Result<()>),
) {
    // When all posts so far would have gone, at the slow pace.
    let (mut paid_until, mut next) = (Instant::now(), Instant::now());
    while let Some(first) = waiting.recv().await {
        sleep_until(next).await;
        let mut all = vec![first];
        if paid_until > Instant::now() + SLOW_PAUSE * (BURST - 1) {
            sleep_until(paid_until - SLOW_PAUSE * (BURST - 1)).await;
            all.extend(std::iter::from_fn(|| waiting.try_recv().ok()));
        }
        let dropped = all.drain(..all.len().saturating_sub(MOST_TOGETHER)).count();
        let dropped = (dropped > 0).then(|| format!("({} left out)", count(dropped, "earlier notification")));
        let lines: Vec<String> = dropped.into_iter().chain(all.iter().map(|each| as_text(&each.text))).collect();
        let Some(Notification { url, event, .. }) = all.pop() else { continue };
        let posted = post(url, serde_json::json!({"event": event, "text": lines.join("\n")})).await;
        report(posted);
        (paid_until, next) = (paid_until.max(Instant::now()) + SLOW_PAUSE, Instant::now() + PAUSE);
    }
}

fn unsent(cause: reqwest::Error) -> Error {
    let cause = cause.without_url();
    let root = std::iter::successors(Some(&cause as &dyn std::error::Error), |cause| cause.source()).last();
    Error::new(root.map(ToString::to_string).unwrap_or_default())
}

async fn post(url: String, body: serde_json::Value) -> Result<()> {
    #[allow(deprecated, reason = "ring is the provider that builds quickly and links statically")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(PATIENCE);
    let http = http.build().map_err(unsent)?;
    let mut tries = 0;
    loop {
        let (error, asked) = match http.post(&url).json(&body).send().await {
            Ok(reply) if reply.status().is_success() => return Ok(()),
            Ok(reply) => {
                let error = Error::new(format!("the server answered {}", reply.status()));
                if !reply.status().is_server_error() && reply.status() != StatusCode::TOO_MANY_REQUESTS {
                    return Err(error);
                }
                (error, reply.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok()))
            }
            Err(cause) => (unsent(cause), None),
        };
        tries += 1;
        if tries == TRIES {
            return Err(error);
        }
        sleep(asked.map_or(PAUSE * tries, Duration::from_secs).min(SLOW_PAUSE)).await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_goes_at_slacks_pace_and_then_in_one_post_with_the_newest() {
        let ((queue, waiting), began, posts) = (mpsc::channel(MOST_WAITING), Instant::now(), RefCell::new(Vec::new()));
        for number in 0..100 {
            let text = format!("<!channel> {number}");
            queue.try_send(Notification { url: String::new(), event: "cell_ended", text }).ok().unwrap();
        }
        drop(queue);
        let post = |_, body: serde_json::Value| {
            posts.borrow_mut().push((began.elapsed().as_secs(), body["text"].as_str().unwrap().to_owned()));
            async { Ok(()) }
        };
        keep_posting(waiting, post, Result::unwrap).await;
        let (times, texts): (Vec<u64>, Vec<String>) = posts.into_inner().into_iter().unzip();
        assert_eq!(times, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 60]);
        assert_eq!(texts[0], "&lt;!channel&gt; 0");
        assert!(texts[10].starts_with("(80 earlier notifications left out)\n") && texts[10].ends_with(" 99"));
    }
}
