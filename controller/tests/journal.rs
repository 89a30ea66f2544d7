//! The cell log on disk: its format, its size, and what it makes of files that are not as it left them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tpukernel_base::Ranks;
use tpukernel_controller::journal::{Entry, FORMAT, Mark, Page, Read, Submission, Writer, Written};
use tpukernel_wire::protocol::{CellId, Event, Report, Stream, Task};

const SIZE: u64 = 64 << 10;

fn append(writer: &mut Writer, cell: CellId, entry: Entry) -> Written {
    writer.append(vec![(cell, entry)], Mark(0));
    writer.flush()
}

fn write(folder: &Path, notices: impl IntoIterator<Item = String>) {
    let mut writer = Writer::open(folder, SIZE).unwrap();
    for notice in notices {
        append(&mut writer, 1, Entry::Notice(notice));
    }
}

fn read(folder: &Path) -> Vec<String> {
    let mut notices = Vec::new();
    Writer::open(folder, SIZE).unwrap().replay(|_, entry| {
        if let Entry::Notice(notice) | Entry::OutOfStep(Some(notice)) = entry {
            notices.push(notice);
        }
    });
    notices
}

/// All of cell 1, in pages of about `bytes`.
fn pages(writer: &mut Writer, bytes: u64) -> Vec<Page> {
    let mut page = |from| writer.plan(Read { id: 0, cell: 1, from, bytes }).run();
    std::iter::successors(Some(page(None)), |last| last.more.then(|| page(Some(last.end)))).collect()
}

fn report(index: u64) -> Entry {
    let events = vec![Event::Stream(Stream::Stdout, format!("line {index}"))];
    Entry::Report { seq: None, report: Report { index, rank: 0, events } }
}

/// A log in which cell 1 has three reports.
fn running_cell(folder: &Path) -> Writer {
    let submission = Submission {
        request: "request".into(),
        client: "client".into(),
        user: "user".into(),
        task: Task::Code("pass".into()),
        targets: Ranks::all(1),
        stop_on_failure: false,
        input: false,
        init: false,
        in_notebook: false,
        plot: Vec::new(),
        now: false,
        guard: None,
        chore: false,
    };
    let mut writer = Writer::open(folder, SIZE).unwrap();
    for entry in [Entry::Submitted(submission), report(0), report(1), report(2)] {
        append(&mut writer, 1, entry);
    }
    writer
}

fn segments(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn split(text: &str) -> Vec<String> {
    text.split(' ').map(String::from).collect()
}

#[test]
fn it_keeps_its_newest_part_within_its_size_and_every_segment_states_the_format() {
    let folder = tempfile::tempdir().unwrap();
    let notices: Vec<String> = (0..2000).map(|number| format!("{number:0100}")).collect();
    write(folder.path(), notices.clone());
    let texts: Vec<String> =
        segments(folder.path()).iter().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    assert!(texts.iter().all(|text| text.starts_with(&format!("[0,{{\"format\":{FORMAT}}}]\n"))));
    assert!((SIZE * 3 / 4..=SIZE).contains(&(texts.concat().len() as u64)));
    assert!(notices.ends_with(&read(folder.path())));
}

#[test]
fn what_still_stands_outlives_its_segment() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::open(folder.path(), SIZE).unwrap();
    append(&mut writer, 0, Entry::OutOfStep(Some("stands".into())));
    while !pages(&mut writer, SIZE)[0].start_is_gone {
        append(&mut writer, 1, Entry::Notice("x".repeat(1000)));
    }
    assert_eq!(read(folder.path())[0], "stands");
}

#[test]
fn cut_at_any_byte_it_gives_the_whole_lines_before_the_cut_and_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), split("one twø three"));
    let whole = std::fs::read(&segments(folder.path())[0]).unwrap();
    for length in 0..whole.len() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("00000001.jsonl"), &whole[..length]).unwrap();
        write(folder.path(), split("later"));
        let lines = whole[..length].iter().filter(|byte| **byte == b']').count().saturating_sub(1);
        assert_eq!(read(folder.path()), [&split("one twø three")[..lines], &split("later")].concat(), "{length}");
    }
}

#[test]
fn a_damaged_line_costs_only_itself() {
    for damage in [&b"\0\0\0\0"[..], b"\xff\xfe", b"[1,{\"unknown\":1}]", b"[", b"[,", &[b'['; 100_000]] {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), split("one two three"));
        let path = &segments(folder.path())[0];
        let text = std::fs::read(path).unwrap();
        let mut lines: Vec<&[u8]> = text.split(|byte| *byte == b'\n').collect();
        lines[2] = damage;
        std::fs::write(path, lines.join(&b'\n')).unwrap();
        assert_eq!(read(folder.path()), split("one three"));
    }
}

#[test]
fn missing_segments_and_stray_files_are_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    split("one two three").into_iter().for_each(|notice| write(folder.path(), [notice]));
    std::fs::remove_file(&segments(folder.path())[1]).unwrap();
    for name in [".DS_Store", "00000001.jsonl.bak", "4000000000.jsonl", "18446744073709551615.jsonl"] {
        std::fs::write(folder.path().join(name), "stray").unwrap();
    }
    write(folder.path(), split("four"));
    assert_eq!(read(folder.path()), split("one three four"));
}

#[test]
fn a_newer_format_is_refused_and_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let (path, text) =
        (folder.path().join("00000007.jsonl"), format!("[0,{{\"format\":{}}}]\nwho knows\n", FORMAT + 1));
    std::fs::write(&path, &text).unwrap();
    let error = Writer::open(folder.path(), SIZE).unwrap_err();
    assert!(error.message.contains("from a newer tpukernel") && error.hint.unwrap().contains("upgrade"));
    assert_eq!((segments(folder.path()), std::fs::read_to_string(&path).unwrap()), (vec![path], text));
}

#[test]
fn what_the_disk_took_and_then_lost_shows_as_a_hole_on_any_page() {
    for (lost, bytes) in ["line 0", "line 1", "line 2"].into_iter().flat_map(|lost| [(lost, 1), (lost, SIZE)]) {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = running_cell(folder.path());
        assert!(!pages(&mut writer, bytes).iter().any(|page| page.has_hole));
        let path = &segments(folder.path())[0];
        let text = std::fs::read_to_string(path).unwrap();
        for damaged in [&text.replace(lost, "\0\0\0\0\0\0"), &text[..text.find(lost).unwrap()]] {
            std::fs::write(path, damaged).unwrap();
            assert!(pages(&mut writer, bytes).iter().any(|page| page.has_hole), "{damaged}");
        }
    }
}

#[test]
fn a_failed_sync_is_a_fault_until_one_works_and_what_stands_is_written_again() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = running_cell(folder.path());
    let unsynced = writer.take_unsynced().unwrap();
    writer.synced(&unsynced, Err(ErrorKind::StorageFull.into()));
    let written = append(&mut writer, 1, report(3));
    assert!(written.fault.is_some() && written.dropped.contains_key(&1));
    assert!(std::fs::read_to_string(&segments(folder.path())[1]).unwrap().contains("submitted"));

    let unsynced = writer.take_unsynced().unwrap();
    writer.synced(&unsynced, unsynced.sync());
    assert_eq!(writer.flush().fault, None);
}

#[test]
fn every_line_of_the_first_releases_log_is_read() {
    let (folder, text) = (tempfile::tempdir().unwrap(), include_str!("log-of-0.2.0.jsonl"));
    std::fs::write(folder.path().join("00000001.jsonl"), text).unwrap();
    let (mut writer, mut entries) = (Writer::open(folder.path(), SIZE).unwrap(), 0);
    writer.replay(|_, _| entries += 1);
    assert_eq!(entries, text.lines().count());
    let page = &pages(&mut writer, SIZE)[0];
    assert_eq!((page.entries.len(), page.has_hole, page.start_is_gone), (5, false, false));
}
