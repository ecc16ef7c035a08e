//! Ending a text where it first spells a stop, however the tokens cut it.

/// Holds back what may be the start of a stop.
pub(super) struct Stops<'a> {
    stops: &'a [String],
    held: String,
    /// For each byte that is held, whether it is to be printed.
    is_shown: Vec<bool>,
    pub(super) is_reached: bool,
}

impl<'a> Stops<'a> {
    /// No stop is empty.
    pub(super) fn new(stops: &'a [String]) -> Self {
        Self { stops, held: String::new(), is_shown: Vec::new(), is_reached: false }
    }

    /// Takes more text, and gives what is known to come before any stop.
    pub(super) fn push(&mut self, piece: &str) -> String {
        self.take_in(piece, true)
    }

    /// The same for a special token, which is never printed. It counts only where a stop spells all
    /// of it, so that `--stop end` does not match in `<|end_header|>`.
    pub(super) fn push_hidden(&mut self, token: &str) -> String {
        let is_spelt = self.stops.iter().any(|stop| stop.contains(token));
        self.take_in(if is_spelt { token } else { "" }, false)
    }

    /// What is held back, once no more text will come.
    pub(super) fn flush(&mut self) -> String {
        self.release(self.held.len())
    }

    fn take_in(&mut self, piece: &str, is_shown: bool) -> String {
        if self.is_reached {
            return String::new();
        }
        self.held.push_str(piece);
        self.is_shown.resize(self.held.len(), is_shown);
        let held = &self.held;
        // The stop that ends first is the one that single characters would have reached.
        let found =
            self.stops.iter().filter_map(|stop| held.find(stop).map(|at| (at + stop.len(), at)));
        if let Some((_, start)) = found.min() {
            self.is_reached = true;
            self.held.truncate(start);
            return self.flush();
        }
        let may_start = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&held[at..]));
        self.release(held.char_indices().map(|(at, _)| at).find(may_start).unwrap_or(held.len()))
    }

    fn release(&mut self, len: usize) -> String {
        let characters = self.held[..len].char_indices();
        let shown = characters.filter(|&(at, _)| self.is_shown[at]).map(|(_, it)| it).collect();
        self.held.drain(..len);
        self.is_shown.drain(..len);
        shown
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use tilewise_testkit::config;

    use super::*;

    fn text(lens: std::ops::Range<usize>) -> impl Strategy<Value = String> {
        vec(select(&['a', 'b', 'é']), lens).prop_map(String::from_iter)
    }

    #[test]
    fn a_special_token_can_be_part_of_a_stop_and_is_never_shown() {
        let texts = ["<cut>b".to_owned()];
        let mut stops = Stops::new(&texts);
        let shown = [stops.push_hidden("<cut>"), stops.push("a"), stops.push_hidden("<cut>")];
        assert_eq!((shown.concat(), stops.is_reached), ("a".into(), false));
        assert_eq!((stops.push("b") + &stops.flush(), stops.is_reached), (String::new(), true));
    }

    proptest! {
        #![proptest_config(config(2000))]

        #[test]
        fn the_text_ends_at_the_first_stop_in_any_pieces(pieces in vec(text(0..4), 0..8), texts in vec(text(1..5), 0..3)) {
            let whole = pieces.concat();
            let starts = (0..=whole.len()).filter_map(|end| whole.get(..end));
            let cut = starts.filter_map(|start| texts.iter().filter_map(|stop| start.strip_suffix(stop)).min()).next();
            let mut stops = Stops::new(&texts);
            let shown = String::from_iter(pieces.iter().map(|piece| stops.push(piece))) + &stops.flush();
            prop_assert_eq!(shown, cut.unwrap_or(&whole));
            prop_assert_eq!(stops.is_reached, cut.is_some());
        }
    }
}
