//! What to run, and in which order.

use std::fmt;
use std::sync::Arc;

use crate::tensor::{Id, Span};
use crate::{ComputeSet, Scalar, Stream, Tensor};

/// Steps that run bulk-synchronously: every tile finishes one before any starts the next.
///
/// Programs nest to any depth, and a clone shares the steps.
#[derive(Clone)]
#[must_use]
pub struct Program(Option<Arc<Node>>);

enum Node {
    /// Neither the count nor the programs are empty, so every round takes a step.
    Repeat(usize, Vec<Program>),
    Action(Action),
}

/// What one step does.
#[derive(Debug)]
pub(crate) enum Action {
    Copy(String, Vec<Transfer>),
    Execute(ComputeSet),
}

impl Program {
    /// Runs programs one after another.
    pub fn sequence(programs: impl IntoIterator<Item = Self>) -> Self {
        Self::rounds(1, programs.into_iter().collect())
    }

    /// Runs a program `count` times.
    pub fn repeat(count: usize, program: Self) -> Self {
        Self::rounds(count, vec![program])
    }

    /// One exchange phase, with a name for profiles. All transfers read before any writes.
    pub fn copy(name: &str, transfers: impl IntoIterator<Item = Transfer>) -> Self {
        Self::of(Action::Copy(name.to_owned(), transfers.into_iter().collect()))
    }

    /// Runs a compute set.
    pub fn execute(set: ComputeSet) -> Self {
        Self::of(Action::Execute(set))
    }

    fn of(action: Action) -> Self {
        Self(Some(Arc::new(Node::Action(action))))
    }

    fn rounds(count: usize, mut programs: Vec<Self>) -> Self {
        programs.retain(|program| program.0.is_some());
        Self((count > 0 && !programs.is_empty()).then(|| Arc::new(Node::Repeat(count, programs))))
    }

    /// The actions in the order in which they run. The open loops are on the heap, not the stack.
    pub(crate) fn actions(&self) -> impl Iterator<Item = &Action> {
        let rounds = |count, programs| std::iter::repeat_n::<&[Self]>(programs, count).flatten();
        let mut open = vec![rounds(1, std::slice::from_ref(self))];
        std::iter::from_fn(move || {
            loop {
                match open.last_mut()?.next().and_then(|program| program.0.as_deref()) {
                    Some(Node::Action(action)) => return Some(action),
                    Some(Node::Repeat(count, programs)) => open.push(rounds(*count, programs)),
                    None => drop(open.pop()),
                }
            }
        })
    }
}

/// Takes the nested programs out first, so that dropping them does not recurse.
impl Drop for Node {
    fn drop(&mut self) {
        let Self::Repeat(_, programs) = self else { return };
        while let Some(Program(node)) = programs.pop() {
            if let Some(Self::Repeat(_, inner)) = &mut node.and_then(Arc::into_inner) {
                programs.append(inner);
            }
        }
    }
}

/// Lists the first steps, since repeats may make any number.
impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let actions = &mut self.actions();
        let list = &mut f.debug_list();
        list.entries(actions.take(100));
        if actions.next().is_some() { list.finish_non_exhaustive() } else { list.finish() }
    }
}

/// One movement of data. Its two ends must be equally long.
#[derive(Clone, Debug)]
#[must_use]
pub struct Transfer(pub(crate) Route);

#[derive(Clone, Debug)]
pub(crate) enum Route {
    Tiles(Span, Vec<Span>),
    FromHost(Id, Span),
    ToHost(Span, Id),
}

impl Transfer {
    /// From one tensor to another, on any tiles.
    pub fn between<T: Scalar>(from: Tensor<T>, to: Tensor<T>) -> Self {
        Self::multicast(from, [to])
    }

    /// From one tensor to many. The sender pays for one.
    pub fn multicast<T: Scalar>(from: Tensor<T>, to: impl IntoIterator<Item = Tensor<T>>) -> Self {
        Self(Route::Tiles(from.span, to.into_iter().map(|tensor| tensor.span).collect()))
    }

    /// Fills a tensor with the next elements that the host has pushed.
    pub fn from_host<T: Scalar>(from: Stream<T>, to: Tensor<T>) -> Self {
        Self(Route::FromHost(from.id, to.span))
    }

    /// Queues a tensor, all of which must have been written, for the host to pull.
    pub fn to_host<T: Scalar>(from: Tensor<T>, to: Stream<T>) -> Self {
        Self(Route::ToHost(from.span, to.id))
    }
}
