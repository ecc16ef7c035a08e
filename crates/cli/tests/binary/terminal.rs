//! `chat` in a terminal.
#![cfg(unix)]

use serde_json::{Value, json};
use tilewise_testkit::Terminal;

use crate::chat::{folder, letters_only, spelt};
use crate::families;

const PROMPT: &str = "> ";
const CTRL_C: &str = "\x03";

/// Sends keys once the editor is ready, and returns the prompt that the model got for them.
fn turn(terminal: &mut Terminal, keys: &str) -> String {
    terminal.expect(PROMPT);
    terminal.press(keys);
    terminal.expect("{\"prompt_ids\":");
    let report = format!("{{\"prompt_ids\":{}}}", terminal.expect("}"));
    let report: Value = serde_json::from_str(&report).unwrap();
    spelt(&report["prompt_ids"]).replace('|', "")
}

#[test]
fn a_paste_is_one_whole_turn_and_keys_edit_the_line() {
    let folder = folder();
    let mut chat = folder.command(&["chat", "--json", "--max-tokens", "1"]);
    chat.args(letters_only());
    let terminal = &mut Terminal::run(chat);
    let [left, up] = ["\x1b[D", "\x1b[A"];
    assert!(turn(terminal, &format!("fg{left}i\r")).ends_with("[u]fig<e>a"));
    assert!(turn(terminal, &format!("{up}s\r")).ends_with("[u]figs<e>a"));

    let pasted = format!("a\n{}\nc", "b".repeat(5000));
    let keys = format!("\x1b[200~{}\x1b[201~\r", pasted.replace('\n', "\r"));
    assert!(turn(terminal, &keys).ends_with(&format!("[u]{pasted}<e>a")));
}

#[test]
fn ctrl_c_stops_a_reply_and_keeps_the_conversation() {
    let folder = folder();
    let vast = json!({"model_type": "gemma2", "max_position_embeddings": 1 << 28});
    folder.write("config.json", families::config(vast).to_string());
    let mut chat = folder.command(&["chat", "--max-tokens", "99999999", "--logit-bias", "20=999"]);
    chat.args(letters_only());
    let terminal = &mut Terminal::run(chat);
    let fed = ["hi\r", "i\r"].map(|keys| {
        // At the prompt, it only clears the line. The editor then leaves its mode for pastes.
        terminal.expect(PROMPT);
        terminal.press(&format!("never sent{CTRL_C}"));
        terminal.expect("\x1b[?2004l");
        terminal.expect(PROMPT);
        terminal.press(keys);
        terminal.expect("ggg");
        terminal.press(CTRL_C);
        let before = terminal.expect(" prompt tokens");
        before.rsplit('\n').next().unwrap().parse::<usize>().unwrap()
    });
    // The second turn follows the first reply's last token, and all before that is in the cache.
    assert_eq!(
        fed,
        ["<s>|[u]|h|i|<e>|a".split('|').count(), "g|<e>|[u]|i|<e>|a".split('|').count()]
    );
}

#[test]
fn a_turn_that_can_never_fit_is_left_out() {
    let folder = folder();
    let small = json!({"model_type": "gemma2", "max_position_embeddings": 40});
    folder.write("config.json", families::config(small).to_string());
    let mut chat = folder.command(&["chat", "--json", "--max-tokens", "1"]);
    chat.args(letters_only());
    let terminal = &mut Terminal::run(chat);
    turn(terminal, "hi\r");
    terminal.expect(PROMPT);
    terminal.press(&format!("{}\r", "b".repeat(50)));
    terminal.expect("that turn is left out");
    let prompt = turn(terminal, "fig\r");
    assert!(prompt.starts_with("<s>[u]hi<e>") && !prompt.contains("bbb"), "{prompt}");
}
