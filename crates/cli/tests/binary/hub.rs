//! Fetching from a Hub on loopback that has faults.
#![expect(clippy::disallowed_types, reason = "tests may sleep on a lock")]

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::folder::{Folder, with};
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
    /// A 429 whose quota is reset in so many seconds.
    RateLimit(u32),
}

/// Each fault strikes the next request for its file, once.
#[derive(Default)]
struct State {
    faults: Vec<(&'static str, Fault)>,
    requests: Vec<String>,
    is_mirror: bool,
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
        let state = Arc::new(Mutex::new(State { faults: faults.into(), ..State::default() }));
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
                let reply = reply(&request, folder.join(file), &fault);
                let reply = if state.is_mirror { mirrored(&request, &reply) } else { reply };
                let _ = stream.write_all(&reply);
                state.requests.push(request);
                stalled.extend(matches!(fault, Some(Fault::Stall)).then_some(stream));
            }
        });
        Self { model, home: tempfile::tempdir().unwrap(), url, state }
    }

    fn command(&self) -> Command {
        self.command_with(&[&PROMPT[..], &["--model", "owner/name"]].concat())
    }

    fn command_with(&self, arguments: &[&str]) -> Command {
        let mut command = tilewise(arguments);
        command.env_clear();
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
        Some(Fault::RateLimit(seconds)) => {
            let more = format!("ratelimit: \"resolvers\";r=0;t={seconds}\r\ncontent-length: 0\r\n");
            return head(429, more);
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

/// Only a HEAD that succeeds gives the hash and the commit.
fn mirrored(request: &str, reply: &[u8]) -> Vec<u8> {
    let (head, body) =
        reply.split_at(reply.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
    if request.starts_with("HEAD") && head.starts_with(b"HTTP/1.1 200") {
        return head.into();
    }
    let lines = str::from_utf8(head).unwrap().split_inclusive('\n');
    let kept = lines.filter(|line| !line.starts_with("etag") && !line.starts_with("x-repo-commit"));
    [String::from_iter(kept).as_bytes(), body].concat()
}

#[test]
fn a_mirror_is_asked_for_the_hash_that_it_leaves_out() {
    let hub = Hub::new(&[(WEIGHTS, Fault::FlipByte)]);
    hub.state.lock().unwrap().is_mirror = true;
    assert_refused(&mut hub.command(), "does not have the hash");
    hub.state.lock().unwrap().faults.push((WEIGHTS, Fault::Cut));
    hub.assert_runs(&mut hub.command());
    assert!(hub.cached(WEIGHTS).exists());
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
        (GENERATION, Fault::RateLimit(999), 1, "try again in 1000 seconds"),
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

#[test]
fn a_prompt_is_refused_before_the_weights_are_fetched() {
    let hub = Hub::new(&[]);
    hub.model
        .write("config.json", with(config(), json!({"max_position_embeddings": 4})).to_string());
    assert_refused(&mut hub.command(), "the prompt has 11 tokens");
    assert!(hub.requests().iter().all(|request| !request.contains(WEIGHTS)));
}

#[test]
fn one_gguf_file_of_a_repository_is_fetched_alone() {
    let hub = Hub::new(&[]);
    hub.model.write("tiny.gguf", crate::gguf::plain_file());
    let logits = |command: &mut Command| json_lines(command)[0]["first_top_logits"].take();
    let local = logits(tilewise(&["generate", "abc", "--model"]).arg(hub.model.path("tiny.gguf")));
    let remote = ["generate", "abc", "--model", "owner/name/tiny.gguf"];
    assert_eq!(logits(&mut hub.command_with(&remote)), local);
    assert_eq!(logits(hub.command_with(&remote).env("HF_HUB_OFFLINE", "1")), local);
    assert!(
        matches!(&hub.requests()[..], [one] if one.contains("owner/name/resolve/main/tiny.gguf"))
    );
}

#[test]
fn a_plain_bert_that_ran_once_runs_offline() {
    let bert = crate::embed::folder();
    for is_mirror in [false, true] {
        let hub = Hub::new(&[]);
        hub.state.lock().unwrap().is_mirror = is_mirror;
        for file in ["config.json", WEIGHTS] {
            std::fs::copy(bert.path(file), hub.model.path(file)).unwrap();
        }
        let embed = || hub.command_with(&["embed", "a b", "--model", "owner/name"]);
        assert_eq!(json_lines(&mut embed()), json_lines(embed().env("HF_HUB_OFFLINE", "1")));
    }
}

#[test]
fn a_rate_limit_is_waited_out() {
    let hub = Hub::new(&[(WEIGHTS, Fault::RateLimit(1))]);
    let output = hub.command().output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && notes.contains("waiting 2 seconds"), "{notes}");
}

#[test]
fn a_gguf_file_that_is_newer_than_the_cached_commit_is_found() {
    let hub = Hub::new(&[]);
    let run = |file: &str| {
        hub.command_with(&["generate", "abc", "--model", &format!("owner/name/{file}")])
    };
    // An older commit, which has one file and was seen to lack the other.
    let older = "a".repeat(40);
    let cache = hub.home.path().join("x/hub/models--owner--name");
    for (path, contents) in [
        ("refs/main".to_owned(), older.clone().into_bytes()),
        (format!("snapshots/{older}/old.gguf"), crate::gguf::plain_file()),
        (format!(".no_exist/{older}/new.gguf"), Vec::new()),
    ] {
        std::fs::create_dir_all(cache.join(&path).parent().unwrap()).unwrap();
        std::fs::write(cache.join(path), contents).unwrap();
    }
    assert_refused(&mut run("new.gguf"), "has no new.gguf");
    hub.model.write("new.gguf", crate::gguf::plain_file());
    json_lines(&mut run("new.gguf"));
    for file in ["old.gguf", "new.gguf"] {
        json_lines(run(file).env("HF_HUB_OFFLINE", "1"));
    }
}

#[test]
fn a_model_that_has_generated_can_chat_offline() {
    let hub = Hub::new(&[]);
    hub.model.write("chat_template.jinja", "b {{ messages[0].content }}");
    hub.assert_runs(&mut hub.command());
    let mut chat = hub.command_with(&["generate", "--chat", "c", "--model", "owner/name"]);
    let requests = hub.requests();
    assert_eq!(json_lines(&mut chat)[0]["prompt_ids"], json!([1, 2]));
    assert_eq!(hub.requests(), requests);
}

#[test]
#[cfg(unix)]
fn ctrl_c_or_kill_leaves_no_part_of_a_download() {
    use std::os::unix::process::ExitStatusExt;

    for signal in [2, 15] {
        let hub = Hub::new(&[(WEIGHTS, Fault::Stall)]);
        let blobs = hub.home.path().join("x/hub/models--owner--name/blobs");
        let has_part = || {
            let mut files = std::fs::read_dir(&blobs).into_iter().flatten().flatten();
            files.any(|file| file.file_name().to_string_lossy().starts_with(".tmp"))
        };
        let mut child = hub.command().env("HF_HUB_DOWNLOAD_TIMEOUT", "600").spawn().unwrap();
        while !(hub.requests().iter().any(|request| request.contains(WEIGHTS)) && has_part()) {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::yield_now();
        }
        let kill = format!("kill -{signal} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert!(!has_part());
    }
}
