//! Fetching from a Hub on loopback that has faults.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::Value;
use tempfile::TempDir;

use crate::folder::Folder;
use crate::generate::{PROMPT, config, shapes};
use crate::{assert_refused, json_lines, tilewise};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";
const GENERATION: &str = "generation_config.json";

#[derive(Clone)]
enum Fault {
    Status(u16),
    /// Half of the body, and then the end of the connection or silence.
    Cut,
    Stall,
    IgnoreRange,
    FlipByte,
    Redirect(String),
}

/// Each fault strikes the next request for its file, once.
#[derive(Default)]
struct State {
    faults: Vec<(&'static str, Fault)>,
    requests: Vec<String>,
}

struct Hub {
    model: Folder,
    home: TempDir,
    url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn new(faults: &[(&'static str, Fault)]) -> Self {
        let model = Folder::new(&config(), &shapes());
        model.write(GENERATION, "{}");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { faults: faults.into(), requests: Vec::new() }));
        let shared = state.clone();
        let folder = model.path("");
        std::thread::spawn(move || {
            let mut stalled = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let file = request.split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
                let mut state = shared.lock().unwrap();
                let due = state.faults.iter().position(|(name, _)| *name == file);
                let fault = due.map(|index| state.faults.remove(index).1);
                let _ = stream.write_all(&reply(&request, folder.join(file), &fault));
                state.requests.push(request);
                stalled.extend(matches!(fault, Some(Fault::Stall)).then_some(stream));
            }
        });
        Self { model, home: tempfile::tempdir().unwrap(), url, state }
    }

    fn command(&self) -> Command {
        let mut command = tilewise(&PROMPT);
        command.args(["--model", "owner/name"]).env_clear();
        command.envs(
            std::env::vars_os().filter(|(name, _)| name == "TILEWISE_TIER" || name == "SystemRoot"),
        );
        command.envs(["HOME", "USERPROFILE"].map(|name| (name, self.home.path())));
        command
            .env("HF_HOME", "~/x")
            .env("HF_ENDPOINT", &self.url)
            .env("HF_HUB_DOWNLOAD_TIMEOUT", "2");
        command
    }

    #[track_caller]
    fn assert_runs(&self, command: &mut Command) {
        let logits =
            |command: &mut Command| -> Value { json_lines(command)[0]["first_top_logits"].clone() };
        assert_eq!(logits(command), logits(&mut self.model.command(&PROMPT)));
    }

    fn cached(&self, file: &str) -> PathBuf {
        self.home.path().join(format!("x/hub/models--owner--name/snapshots/{COMMIT}/{file}"))
    }

    fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.clone()
    }
}

fn reply(request: &str, path: PathBuf, fault: &Option<Fault>) -> Vec<u8> {
    let head = |status: u16, more: String| {
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\nx-repo-commit: {COMMIT}\r\n{more}\r\n")
            .into_bytes()
    };
    let Ok(mut body) = std::fs::read(&path) else {
        return head(404, "content-length: 0\r\n".into());
    };
    let hash = if path.ends_with(WEIGHTS) {
        digest(&SHA256, &body)
    } else {
        digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &[format!("blob {}\0", body.len()).as_bytes(), &body].concat(),
        )
    };
    let hash = String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}")));
    let range =
        request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
    let mut start = range.map_or(0, |start| start.parse().unwrap());
    let size = body.len();
    match fault {
        Some(Fault::Status(status)) => {
            let more = format!("etag: \"{hash}\"\r\nretry-after: 0\r\ncontent-length: 2\r\n");
            return [head(*status, more), b"{}".into()].concat();
        }
        Some(Fault::Redirect(url)) => {
            return head(
                302,
                format!("x-linked-etag: \"{hash}\"\r\nlocation: {url}\r\ncontent-length: 0\r\n"),
            );
        }
        Some(Fault::Cut | Fault::Stall) => body.truncate((start + size) / 2),
        Some(Fault::IgnoreRange) => start = 0,
        Some(Fault::FlipByte) => body[size - 1] ^= 1,
        None => {}
    }
    let more = format!(
        "etag: \"{hash}\"\r\ncontent-length: {}\r\ncontent-range: bytes {start}-{}/{size}\r\n",
        size - start,
        size - 1
    );
    [head(if start > 0 { 206 } else { 200 }, more), body.split_off(start)].concat()
}

#[test]
fn passing_faults_are_outlived_and_the_model_then_runs_offline() {
    let weights = [Fault::Status(503), Fault::Cut, Fault::Stall, Fault::IgnoreRange];
    let hub = Hub::new(
        &[&weights.map(|fault| (WEIGHTS, fault))[..], &[(GENERATION, Fault::Status(429))]].concat(),
    );
    hub.assert_runs(&mut hub.command());
    assert_eq!(
        std::fs::read(hub.cached(WEIGHTS)).unwrap(),
        std::fs::read(hub.model.path(WEIGHTS)).unwrap()
    );
    let requests = hub.requests();
    assert!(
        requests[0].contains("/main/") && requests[1..].iter().all(|line| line.contains(COMMIT))
    );
    hub.assert_runs(&mut hub.command());
    hub.assert_runs(hub.command().env("HF_HUB_OFFLINE", "1"));
    assert_eq!(hub.requests(), requests);
}

#[test]
fn lasting_faults_are_named_and_leave_nothing_in_the_cache() {
    for (file, fault, times, cause) in [
        (GENERATION, Fault::Status(429), 4, "429"),
        (WEIGHTS, Fault::Status(403), 1, "HF_TOKEN"),
        (WEIGHTS, Fault::Status(200), 1, "does not have the hash"),
        (WEIGHTS, Fault::FlipByte, 1, "does not have the hash"),
    ] {
        let hub = Hub::new(&vec![(file, fault); times]);
        assert_refused(&mut hub.command(), cause);
        assert!(!hub.cached(file).exists());
        hub.assert_runs(&mut hub.command());
    }
}

#[test]
#[cfg(unix)]
fn a_damaged_copy_is_named_or_fetched_again() {
    let hub = Hub::new(&[]);
    hub.assert_runs(&mut hub.command());
    for file in [GENERATION, WEIGHTS] {
        std::fs::write(hub.cached(file), r#"{"error": "too many requests"}"#).unwrap();
        assert_refused(hub.command().env("HF_HUB_OFFLINE", "1"), "is damaged");
        hub.assert_runs(&mut hub.command());
    }
}

#[test]
fn an_absent_file_is_asked_for_once() {
    let hub = Hub::new(&[]);
    std::fs::remove_file(hub.model.path(GENERATION)).unwrap();
    (0..2).for_each(|_| hub.assert_runs(&mut hub.command()));
    assert_eq!(hub.requests().iter().filter(|request| request.contains(GENERATION)).count(), 1);
}

#[test]
fn the_token_stays_with_the_hub() {
    let store = Hub::new(&[]);
    let hub = Hub::new(&[
        (WEIGHTS, Fault::Redirect(format!("/moved/{WEIGHTS}"))),
        (WEIGHTS, Fault::Redirect(format!("{}/{WEIGHTS}", store.url))),
    ]);
    hub.assert_runs(hub.command().env("HF_TOKEN", "made-up"));
    assert!(hub.requests().iter().all(|request| request.contains("Bearer made-up")));
    assert!(matches!(&store.requests()[..], [request] if !request.contains("made-up")));
}

#[test]
fn first_runs_at_once_all_succeed() {
    let hub = Hub::new(&[]);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| hub.assert_runs(&mut hub.command())))
    });
}

#[test]
fn a_revision_is_obeyed_or_refused() {
    let hub = Hub::new(&[]);
    hub.assert_runs(hub.command().args(["--revision", "refs/pr/1"]));
    assert!(hub.requests()[0].contains("/resolve/refs%2Fpr%2F1/"));
    assert_refused(hub.command().args(["--revision", &"f".repeat(40)]), "in place of");
    assert_refused(hub.command().args(["--revision", "../x"]), "not a branch");
    assert_refused(hub.model.command(&PROMPT).args(["--revision", "main"]), "--revision");
    assert_refused(hub.command().env_remove("HOME").env_remove("USERPROFILE"), "is not set");
}
