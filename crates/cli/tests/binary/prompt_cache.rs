use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::folder::{Folder, with};
use crate::generate::{config, shapes};
use crate::{assert_refused, json_lines};

fn generate(folder: &Folder, prompt: &str, cache: &Path) -> Command {
    let mut command = folder.command(&["generate", prompt, "--max-tokens", "8"]);
    command.arg("--prompt-cache").arg(cache);
    command
}

/// How many tokens came from the file, once the result is seen to be that of a run without one.
fn reused(folder: &Folder, prompt: &str, cache: &Path, kv: &str) -> Value {
    let plain =
        &json_lines(&mut folder.command(&["generate", prompt, "--max-tokens", "8", "--kv", kv]))[0];
    let report = &json_lines(generate(folder, prompt, cache).args(["--kv", kv]))[0];
    for key in ["ids", "first_top_logits"] {
        assert_eq!(report[key], plain[key]);
    }
    report["cached_tokens"].clone()
}

#[test]
fn the_longest_common_prefix_is_reused() {
    let folder = Folder::new(&config(), &shapes());
    for kv in ["f16", "int8", "int4"] {
        let place = tempfile::tempdir().unwrap();
        let cache = &place.path().join("prompt");
        let prompts =
            ["a b c d", "a b c d", "a b c d e f", "a b", "a b c d e f g", "a b x", "a b c"];
        assert_eq!(prompts.map(|prompt| reused(&folder, prompt, cache, kv)), [0, 3, 4, 1, 6, 2, 2]);
        assert_eq!(fs::read_dir(place.path()).unwrap().count(), 1);
    }
}

/// Written by the first release with this flag. It must never be written again.
#[test]
fn the_stored_sample_opens() {
    let folder = Folder::new(&config(), &shapes());
    let cache = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&cache, include_bytes!("v1-prompt.kv")).unwrap();
    let run = |cache: &Path| {
        json_lines(generate(&folder, "a b c d e f", cache).env("TILEWISE_TIER", "portable"))
            .remove(0)
    };
    let restored = run(&cache);
    fs::write(&cache, "").unwrap();
    let fresh = run(&cache);
    assert_eq!([&restored["cached_tokens"], &fresh["cached_tokens"]], [5, 0]);
    assert_eq!(restored["ids"], fresh["ids"]);
}

#[test]
fn a_file_that_does_not_fit_is_refused_and_kept() {
    let folder = Folder::new(&config(), &shapes());
    let place = tempfile::tempdir().unwrap();
    let cache = &place.path().join("prompt");
    reused(&folder, "a b c", cache, "f16");
    let good = fs::read(cache).unwrap();

    assert_refused(
        generate(&folder, "a", cache).args(["--kv", "bf16"]),
        "other --kv: f16, and not bf16",
    );
    assert_refused(generate(&folder, "a", cache).args(["--weights", "int8"]), "other --weights");
    let other_rotary = Folder::new(&with(config(), json!({"rope_theta": 600})), &shapes());
    assert_refused(&mut generate(&other_rotary, "a", cache), "other config");
    let weights = folder.path("model.safetensors");
    let original = fs::read(&weights).unwrap();
    let mut retrained = original.clone();
    retrained[original.len() - 4] ^= 1;
    fs::write(&weights, retrained).unwrap();
    assert_refused(&mut generate(&folder, "a", cache), "other weights");
    fs::write(&weights, original).unwrap();
    assert_eq!(fs::read(cache).unwrap(), good);

    let flipped = |place: usize| [&good[..place], &[good[place] ^ 1], &good[place + 1..]].concat();
    for (bytes, cause) in [
        (b"My notes\n".to_vec(), "some other kind of file"),
        (b"tilewise prompt cache, version 2\n".to_vec(), "version \"2\""),
        (good[..60].to_vec(), "cut short or damaged"),
        (flipped(60), "cut short or damaged"),
        (good[..good.len() - 1].to_vec(), "is cut short"),
        (flipped(good.len() - 20), "is damaged"),
    ] {
        fs::write(cache, &bytes).unwrap();
        assert_refused(&mut generate(&folder, "a", cache), cause);
        assert_eq!(fs::read(cache).unwrap(), bytes);
    }
    assert_refused(&mut generate(&folder, "a", place.path()), "not a plain file");
    assert_refused(&mut generate(&folder, "a", &place.path().join("no/such")), "its folder");
}

#[test]
#[cfg(target_os = "linux")]
fn a_cache_that_cannot_be_written_costs_no_text() {
    let folder = Folder::new(&config(), &shapes());
    // Not even root can make a file there.
    let cache = Path::new("/proc/prompt");
    assert_eq!(reused(&folder, "a b c", cache, "f16"), 0);
    let notes = String::from_utf8(generate(&folder, "a", cache).output().unwrap().stderr).unwrap();
    assert!(notes.contains("cannot write the prompt cache"), "{notes}");
}

#[test]
fn the_cpus_extension_counts_where_it_changes_the_keys() {
    let folder = Folder::new(&config(), &shapes());
    for activations in ["bf16", "f32"] {
        let cache = &folder.path(activations);
        let run = |extensions| {
            let mut command = generate(&folder, "a b c", cache);
            command.args(["--activations", activations]).env("TILEWISE_EXTENSIONS", extensions);
            command
        };
        json_lines(&mut run("emulated"));
        if activations == "bf16" {
            assert_refused(&mut run("off"), "other CPU extension");
        } else {
            assert_eq!(json_lines(&mut run("off"))[0]["cached_tokens"], 2);
        }
    }
}

#[test]
fn a_chat_writes_its_first_prompt_and_no_more() {
    let folder = crate::chat::folder();
    let saved = |lines: &str| {
        let cache = folder.path(&lines.len().to_string());
        let mut chat = crate::input::piped(&folder, "chat", lines);
        json_lines(chat.args(["--max-tokens", "2", "--prompt-cache"]).arg(&cache));
        fs::read(cache).unwrap()
    };
    assert!(saved("hi\nfig\nbad\n") == saved("hi\n"));
}
