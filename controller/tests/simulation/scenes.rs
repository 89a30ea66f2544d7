//! Histories that are written out, for promises that chance would seldom put to the test.

use std::time::Duration;

use tpukernel_base::{ErrorKind, Ranks};
use tpukernel_wire::protocol::{HostState, Reply, Request, Status, Verdict, View};

use crate::world::World;

const ALPHA: usize = 0;
const BETA: usize = 1;
const SECOND: Duration = Duration::from_secs(1);

/// Two hosts, on which alpha's first cell runs until `finish_cells`.
fn training() -> World {
    let mut world = World::calm(2);
    world.around.holds_cells = true;
    world.run(ALPHA, Ranks::all(2));
    world.pass(SECOND);
    world
}

fn finish_cells(world: &mut World) {
    world.around.holds_cells = false;
    world.pass(SECOND);
}

fn status(world: &mut World) -> Status {
    let Reply::Status(status) = world.ask_within(BETA, Request::Status {}, SECOND) else { panic!("no status") };
    *status
}

fn verdict(world: &World, client: usize, job: &str) -> Option<Verdict> {
    match world.call(client, job).answer.as_ref()? {
        Reply::Ended(ending) => Some(ending.verdict),
        other => panic!("{job} got {other:?}"),
    }
}

/// The question that beta's restart meets, if any.
fn restart(world: &mut World) -> Option<String> {
    match world.ask_within(BETA, Request::Restart { yes: false, kept_after: None }, 10 * SECOND) {
        Reply::Refused(error) if error.kind == ErrorKind::NeedsConsent => Some(error.message),
        _ => None,
    }
}

#[test]
fn a_frozen_disk_holds_up_only_new_cells() {
    let mut world = training();
    world.around.net.disk.frozen_until = world.now() + 60 * SECOND;
    world.run(BETA, Ranks::all(2));
    finish_cells(&mut world);
    for _ in 0..30 {
        world.pass(SECOND);
        assert!(status(&mut world).hosts.iter().all(|host| host.state == HostState::Idle));
    }
    assert!(status(&mut world).warnings.concat().contains("the cell log's disk has not answered"));
    assert_eq!((verdict(&world, ALPHA, "job1"), verdict(&world, BETA, "job2")), (Some(Verdict::Ok), None));
    assert!(world.call(BETA, "job2").screen().contains("Waiting for the cell log"));
    assert!(world.around.truth.reached("job2").is_empty());
    assert!(world.engines.values().all(|engine| engine.unacknowledged() > 0));

    world.settle();
    assert_eq!(verdict(&world, BETA, "job2"), Some(Verdict::Ok));
    assert_eq!(status(&mut world).warnings, [""; 0]);
    world.audit();
}

#[test]
fn a_cell_that_waits_for_the_log_can_be_taken_back_and_one_that_runs_can_not() {
    let mut world = training();
    world.ask_within(ALPHA, Request::Withdraw { cell: 1 }, SECOND);
    finish_cells(&mut world);
    world.around.net.disk.frozen_until = world.now() + 30 * SECOND;
    world.run(ALPHA, Ranks::all(2));
    world.pass(5 * SECOND);
    world.ask_within(ALPHA, Request::Withdraw { cell: 2 }, SECOND);
    world.audit();
    assert_eq!(["job1", "job2"].map(|job| verdict(&world, ALPHA, job)), [Verdict::Ok, Verdict::Interrupted].map(Some));
    assert!(world.around.truth.reached("job2").is_empty());
}

#[test]
fn whose_cell_it_is_and_who_restarted_outlive_the_controller() {
    let mut world = training();
    world.pass(200 * SECOND);
    world.crash_in_next_step = true;
    world.pass(30 * SECOND);
    let question = restart(&mut world).unwrap();
    assert!(question.starts_with("Cell 1 (`job1`), which alpha started, has been running for 3m5"), "{question}");

    world.ask_within(BETA, Request::Restart { yes: true, kept_after: None }, 10 * SECOND);
    finish_cells(&mut world);
    assert!(format!("{:?}", world.call(ALPHA, "job1").answer).contains("beta restarted the slice"));
    world.crash_in_next_step = true;
    world.pass(30 * SECOND);
    for (client, job, is_told) in [(BETA, "job2", false), (ALPHA, "job3", true), (ALPHA, "job4", false)] {
        world.run(client, Ranks::all(2));
        world.settle();
        assert_eq!(world.call(client, job).screen().contains("beta restarted the slice"), is_told, "{job}");
    }
}

#[test]
fn getting_out_of_a_hang_needs_no_consent() {
    let mut world = training();
    world.ask_within(BETA, Request::Interrupt { cell: None, signal: None }, SECOND);
    assert_eq!(restart(&mut world), None);

    let mut world = training();
    world.run(ALPHA, Ranks::all(2));
    world.engines.get_mut(&1).unwrap().crash_worker(&mut world.around);
    world.pass(SECOND);
    assert_eq!(restart(&mut world), None);

    let mut world = training();
    world.engines.get_mut(&1).unwrap().frozen_until = world.now() + 60 * SECOND;
    assert!(restart(&mut world).is_some());
    world.pass(9 * SECOND);
    assert_eq!(restart(&mut world), None);
}

#[test]
fn a_message_that_can_not_be_read_leaves_no_cell_running() {
    let ending = r#"{"report": {"cell": 1, "events": [{"done": {"error": {"traceback": [1]}}}]}}"#;
    for garbled in [ending, r#"{"report": {"cell": "one"}}"#, r#"{"report": "\ud800"#] {
        let mut world = training();
        world.engines.values_mut().for_each(|engine| _ = engine.send_raw(garbled));
        world.pass(SECOND);
        assert_eq!(verdict(&world, ALPHA, "job1"), Some(Verdict::Error), "{garbled}");
    }
    let mut world = training();
    let output = r#"{"report": {"cell": 1, "events": [{"stream": ["stdout", "\ud800"]}]}}"#;
    world.engines.values_mut().for_each(|engine| _ = engine.send_raw(output));
    finish_cells(&mut world);
    assert_eq!(verdict(&world, ALPHA, "job1"), Some(Verdict::Ok));
    assert!(world.call(ALPHA, "job1").screen().contains("a piece of output is missing"));
}

#[test]
fn hosts_that_differ_or_have_switched_something_off_are_named() {
    let mut world = World::calm(3);
    for (rank, engine) in &mut world.engines {
        let jax = if *rank == 2 { "0.7.0" } else { "0.6.2" };
        engine.vitals.versions = [("Python".into(), "3.12".into()), ("jax".into(), jax.into())].into();
        engine.vitals.switched_off = vec!["<b> is off.".into()];
    }
    world.pass(3 * SECOND);
    world.run(ALPHA, Ranks::all(3));
    world.settle();
    let difference = "results: jax is 0.6.2 on ranks 0-1 and 0.7.0 on rank 2. Give";
    assert!(world.call(ALPHA, "job1").screen().lines().next().unwrap().contains(difference));
    let Reply::Shown { text, html } = world.ask_within(BETA, Request::Grid {}, SECOND) else { panic!("no grid") };
    assert!(text.contains(difference) && text.contains("[0-2] <b> is off.\n"), "{text}");
    assert!(html.unwrap().contains("&lt;b&gt; is off."));
}

#[test]
fn reading_a_large_cell_back_holds_nobody_up() {
    let mut world = training();
    for line in 0..40 {
        let text = format!("{}\\nline {line}\\n", "x".repeat(130_000));
        let report = format!(r#"{{"report": {{"cell": 1, "events": [{{"stream": ["stdout", "{text}"]}}]}}}}"#);
        world.engines.get_mut(&0).unwrap().send_raw(&report);
    }
    finish_cells(&mut world);
    world.settle();
    world.crash_in_next_step = true;
    world.pass(30 * SECOND);

    let follow =
        Request::Follow { cell: Some(1), view: View::Notebook(Default::default()), cursor: Default::default() };
    let now = world.now();
    world.clients[ALPHA].start(None, follow, Vec::new(), now);
    status(&mut world);
    assert!(world.clients[ALPHA].calls.last().unwrap().answer.is_none());
    world.settle();
    let screen = world.clients[ALPHA].calls.last().unwrap().screen();
    assert!(screen.contains("line 39") && !screen.contains("Warning"));
}
