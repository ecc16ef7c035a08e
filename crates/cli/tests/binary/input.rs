//! Texts and arguments as people give them.

use std::fs::File;
use std::process::Command;

use crate::folder::Folder;
use crate::generate::{config, shapes};
use crate::{assert_refused, json_lines, tilewise};

pub(crate) fn piped(folder: &Folder, subcommand: &str, bytes: impl AsRef<[u8]>) -> Command {
    folder.write("input", bytes);
    let mut command = folder.command(&[subcommand]);
    command.stdin(File::open(folder.path("input")).unwrap());
    command
}

#[test]
fn a_byte_order_mark_says_how_a_text_is_saved() {
    let folder = Folder::new(&config(), &shapes());
    let clean = json_lines(&mut piped(&folder, "tokenize", "a b"));
    for encode in [u16::to_le_bytes, u16::to_be_bytes] {
        let saved =
            |text: &str| Vec::from_iter(format!("\u{FEFF}{text}").encode_utf16().flat_map(encode));
        assert_eq!(json_lines(&mut piped(&folder, "tokenize", saved("a b"))), clean);
        folder.write("config.json", saved(&config().to_string()));
        assert_eq!(
            json_lines(&mut piped(&folder, "generate", saved("a b")))[0]["prompt_ids"],
            clean[0]["ids"]
        );
    }
    assert_refused(&mut piped(&folder, "generate", b"caf\xE9"), "not valid UTF-8");
    folder.write("config.json", b"{\"caf\xE9\": 1}");
    assert_refused(&mut piped(&folder, "generate", "a"), "config.json: it is not valid UTF-8");
}

#[test]
fn what_is_far_too_large_is_refused_by_its_limit() {
    let folder = Folder::new(&config(), &shapes());
    assert_refused(&mut piped(&folder, "generate", "a ".repeat(1 << 20)), "the limit is 1048576");
    assert_refused(&mut tilewise(&["ipu", "--threads", "100000"]), "the limit is 1024");
    assert_refused(tilewise(&["ipu"]).env("RAYON_NUM_THREADS", "100000"), "the limit is 1024");
    for sizes in ["--tokens 100000 --heads 1", "--tokens 1 --heads 1048576 --head-dim 1"] {
        assert_refused(tilewise(&["ipu"]).args(sizes.split(' ')), "but the limit is");
    }
}

#[test]
fn a_path_is_not_taken_for_a_model_on_the_hub() {
    let folder = Folder::new(&config(), &shapes());
    std::fs::create_dir_all(folder.path("models/llama")).unwrap();
    for (model, cause) in [
        ("model.safetensors", "give its folder"),
        ("models/absent.safetensors", "give its folder"),
        ("absent/model.gguf", "neither a file nor"),
        ("models/llama/absent.gguf", "neither a file nor"),
    ] {
        let mut command = tilewise(&["generate", "a", "--model", model]);
        assert_refused(command.current_dir(folder.path("")).env("HF_HUB_OFFLINE", "1"), cause);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_terminal_is_told_that_its_text_is_awaited() {
    let folder = Folder::new(&config(), &shapes());
    let says_so = |command: &mut Command| {
        String::from_utf8(command.output().unwrap().stderr).unwrap().contains("end it with Ctrl-D")
    };
    // It is open for writing alone, so that reading it does not wait.
    let terminal = File::options().write(true).open("/dev/ptmx").unwrap();
    assert!(says_so(folder.command(&["generate"]).stdin(terminal)));
    assert!(!says_so(&mut piped(&folder, "generate", "a b")));
}

#[test]
fn piped_text_follows_the_prompt_and_a_silent_pipe_holds_nothing_up() {
    let folder = Folder::new(&config(), &shapes());
    for arguments in [&["a"][..], &["a", "-"]] {
        let report = &json_lines(piped(&folder, "generate", "b c").args(arguments))[0];
        assert_eq!(report["prompt_ids"], serde_json::json!([0, 1, 2]));
    }
    let (silent, _writer) = std::io::pipe().unwrap();
    let output = folder.command(&["generate", "a"]).stdin(silent).output().unwrap();
    assert!(
        output.status.success() && String::from_utf8(output.stderr).unwrap().contains("silent")
    );
}

/// Two models take turns at one path while it is loaded. The folder's files are replaced together.
#[test]
#[cfg(unix)]
fn a_model_that_is_replaced_while_it_loads_is_never_mixed() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    let models = [1.0, -2.0].map(|factor| {
        let folder = Folder::new(&config(), &shapes());
        let values = |name: &str, len| {
            crate::folder::values(name, len).into_iter().map(|x| x * factor).collect()
        };
        folder.write_values("model.safetensors", &shapes(), safetensors::Dtype::F32, values);
        folder
    });
    let logits = |report: &serde_json::Value| report["first_top_logits"].clone();
    let wanted =
        models.each_ref().map(|it| logits(&json_lines(&mut it.command(&["generate", "a"]))[0]));
    let place = tempfile::tempdir().unwrap();
    let [link, next] = ["model", "next"].map(|name| place.path().join(name));
    let is_done = AtomicBool::new(false);
    let outputs = std::thread::scope(|scope| {
        scope.spawn(|| {
            for model in models.iter().cycle().take_while(|_| !is_done.load(Relaxed)) {
                std::os::unix::fs::symlink(model.path(""), &next).unwrap();
                std::fs::rename(&next, &link).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let run = |_| tilewise(&["generate", "a", "--json", "--model"]).arg(&link).output();
        let outputs = Vec::from_iter((0..100).map(run));
        is_done.store(true, Relaxed);
        outputs
    });
    for output in outputs.into_iter().map(Result::unwrap) {
        if output.status.success() {
            assert!(wanted.contains(&logits(&serde_json::from_slice(&output.stdout).unwrap())));
        } else {
            let message = String::from_utf8(output.stderr).unwrap();
            assert!(message.contains("changed while the model was being loaded"), "{message}");
        }
    }
}
