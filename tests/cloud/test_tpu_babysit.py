"""`tpu babysit`. tests/ssh shows it bringing a slice back."""

import signal

import pytest
from fake_tpu import STOCK_OUT, ZONE, Refusal
from local_slice import is_alive, wait_for
from webhook import SECRET, Webhook


def babysit(user, *flags):
    job = user.job("tpu", "babysit", "pod-1", "--zone", ZONE, "--interval", "0.01", *flags)
    job.says("READY and HEALTHY")
    return job


def looks(api, times=3):
    """Waits until the babysitter has looked that many more times."""
    before = len(api.made("nodes.get"))
    wait_for(lambda: len(api.made("nodes.get")) >= before + times)


def make(api, user, queued):
    user("tpu", "create", "pod-1", "--slice", "v5e-16", "--zone", ZONE, "--spot", *["--queued"] * queued)
    api.calls.clear()


@pytest.mark.parametrize("queued", [False, True])
def test_each_preemption_is_repaired_through_stock_outs(api, user, queued):
    make(api, user, queued)
    api.node("pod-1")["labels"] = {"added": "later"}
    job = babysit(user, "-c", "echo once >> ran")
    for count in (1, 2):
        with api.lock:
            api.failing_creations = [STOCK_OUT] * count
            api.preempt("pod-1")
        job.says("the commands are done", count)
        assert (api.node("pod-1")["state"], api.node("pod-1")["labels"]) == ("READY", {"added": "later"})
    assert job.output().count("no more capacity") == 3
    assert (user.folder / "ran").read_text() == "once\nonce\n"
    assert all(change.startswith("queuedResources") == queued for change in api.changes())


def test_it_posts_a_preemption_the_repair_and_its_own_end(api, user):
    api.add("pod-1")
    with Webhook() as webhook:
        job = babysit(user, "--notify", webhook.url)
        api.preempt("pod-1")
        job.says("READY and HEALTHY", 2)
        user("tpu", "delete", "pod-1", "--zone", ZONE, "--yes")
        assert job.ends() == 0 and SECRET not in job.output()
    assert [post["event"] for post in webhook.posts] == ["preempted", "recreated", "babysit_ended"]
    assert "pod-1" in webhook.text("preempted")


def test_a_new_tpu_with_the_old_id_is_made_once(api, user):
    api.after_boot = lambda node: node.update(id="7")
    api.add("pod-1")
    job = babysit(user, "-c", "true")
    api.preempt("pod-1")
    wait_for(lambda: "the commands are done" in job.output() or len(api.changes()) > 2, job)
    assert api.changes() == ["nodes.delete", "nodes.create"]


@pytest.mark.parametrize(
    ("lives", "made", "reason"), [(False, 5, "never became usable"), (True, 10, "preempted within")]
)
def test_it_stops_paying_for_tpus_that_do_no_work(api, user, lives, made, reason):
    api.add("pod-1")
    job = babysit(user)
    if not lives:
        api.after_boot = lambda node: node.update(state="PREEMPTED")
    api.preempt("pod-1")
    for count in range(made * lives):
        job.says("READY and HEALTHY", count + 2)
        api.preempt("pod-1")
    assert (job.ends(), len(api.made("nodes.create"))) == (1, made)
    [spec] = user.home.glob("tpus/*/*/pod-1.json")
    assert reason in job.output() and str(spec) in job.output()


def test_a_forgotten_deletion_does_not_lose_the_spec(api, user):
    api.add("pod-1")
    job = babysit(user, "-c", "true")
    api.faults["operations.get"] = [Refusal(404, "no such operation")]
    api.preempt("pod-1")
    job.says("the commands are done")


def test_the_commands_run_again_after_maintenance_but_never_twice_at_once(api, user):
    node = api.add("pod-1")
    job = babysit(user, "-c", "until [ -e fail ]; do sleep 0.02; done; rm fail; false")

    def outage(**fields):
        for change in [fields, {"state": "READY", "health": "HEALTHY"}]:
            node.update(change)
            looks(api)
        return job.output().count("running until")

    assert outage(health="TIMEOUT") == 0
    assert outage(health="UNHEALTHY_MAINTENANCE") == 1
    assert outage(state="REPAIRING") == 1
    (user.folder / "fail").touch()
    job.says("running until", 2)
    assert (job.stop(), api.changes()) == (143, [])


def test_a_failed_look_up_is_not_a_preemption_or_a_deletion(api, user):
    api.add("pod-1")
    job = babysit(user)
    for fault in [Refusal(403, "denied"), Refusal(500, "oops"), Refusal(404, None), Refusal(200, None)]:
        api.faults["nodes.get"] = [fault]
        looks(api)
    for state in ["REPAIRING", "STOPPED", "UNKNOWN"]:
        api.node("pod-1")["state"] = state
        job.says(f"is {state}")
    assert (job.process.poll(), api.changes()) == (None, [])


def test_it_backs_off(api, user):
    api.add("pod-1")
    babysit(user)
    with api.lock:
        api.calls.clear()
        api.faults["nodes.get"] = [Refusal(429, "slow down", {"Retry-After": "1"})] + [Refusal(503, "away")] * 3
    wait_for(lambda: len(api.calls) > 4)
    times = [call.time for call in api.calls[:5]]
    least = [1, 0.01 * 4, 0.01 * 8, 0.01 * 16]
    assert all(after - before >= pause for before, after, pause in zip(times, times[1:], least, strict=False))


def test_it_renews_its_token(api, user):
    api.add("pod-1")
    job = babysit(user, "-c", "true")
    api.token = "token-1"
    api.preempt("pod-1")
    job.says("the commands are done")


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("how", ["elsewhere", "here"])
def test_a_deleted_tpu_stays_deleted(api, user, queued, how):
    make(api, user, queued)
    job = babysit(user)
    if how == "here":
        user("tpu", "delete", "pod-1", "--yes")
    else:
        api.remove("pod-1")
    assert job.ends() == 0
    assert "nothing left to babysit" in job.output()
    assert not api.made("nodes.create", "queuedResources.create")


def test_an_old_preempted_queue_of_the_same_name_does_not_undo_a_deletion(api, user):
    make(api, user, queued=True)
    api.preempt("pod-1")
    api.add("pod-1")
    job = babysit(user)
    api.remove("pod-1")
    assert (job.ends(), api.changes()) == (0, [])


def test_deleting_during_a_stock_out_ends_the_repair(api, user):
    api.add("pod-1")
    job = babysit(user)
    api.faults["nodes.create"] = [Refusal(429, STOCK_OUT["message"])] * 100
    api.preempt("pod-1")
    job.says("no more capacity")
    user("tpu", "delete", "pod-1", "--yes")
    assert (job.ends(), api.nodes) == (0, {})


def test_a_queue_that_the_user_deletes_is_not_joined_again(api, user):
    make(api, user, queued=True)
    job = babysit(user)
    api.held = {"queue"}
    api.preempt("pod-1")
    job.says("WAITING_FOR_RESOURCES")
    with api.lock:
        api.queues.clear()
    assert (job.ends(), api.queues) == (0, {})
    [kept] = user.home.glob("tpus/*/*/pod-1.deleted")
    assert str(kept) in job.output()


def test_the_users_own_recreate_does_not_end_the_watch(api, user):
    api.add("pod-1")
    job = babysit(user)
    user("tpu", "recreate", "pod-1", "--yes")
    looks(api)
    assert (job.process.poll(), api.changes()) == (None, ["nodes.delete", "nodes.create"])


def test_a_babysitter_finishes_what_a_killed_one_began(api, user):
    api.add("pod-1")
    first = babysit(user)
    api.held = {"delete"}
    api.preempt("pod-1")
    wait_for(lambda: api.made("nodes.delete"))
    first.stop(signal.SIGKILL)
    api.held = set()
    babysit(user, "-c", "true").says("the commands are done")
    assert api.changes() == ["nodes.delete", "nodes.create"]


def test_a_dry_run_changes_nothing(api, user):
    api.add("pod-1")
    job = babysit(user, "--dry-run", "-c", "touch ran")
    api.preempt("pod-1")
    job.says("it would be recreated")
    looks(api)
    assert (api.changes(), (user.folder / "ran").exists()) == ([], False)


def test_a_long_command_does_not_stop_the_watch_and_is_ended_with_its_tpu(api, user):
    api.add("pod-1")
    job = babysit(user, "-c", "sleep 600 & echo pid $!; wait")
    sleepers = []
    for count in (1, 2):
        api.preempt("pod-1")
        job.says("\npid ", count)
        sleepers.append(int(job.output().split("\npid ")[-1].split()[0]))

    assert list(map(is_alive, sleepers)) == [False, True]
    assert job.stop(signal.SIGINT) == 130
    assert not is_alive(sleepers[1])


def test_a_wrong_name_ends_it_at_once(api, user):
    api.add("pod-1")
    assert "did you mean pod-1" in user("tpu", "babysit", "pod1", code=1).stderr
