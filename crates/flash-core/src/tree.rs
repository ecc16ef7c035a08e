//! Speculative tokens that form a tree.
//!
//! Each query is run as if its own branch had been appended alone. So a node has two places: the
//! *key* at which it is stored, and the *position* that its depth gives it.

use tilewise_dtypes::{Result, ensure};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    parent: Option<usize>,
    depth: usize,
}

/// The last keys of a sequence. With no nodes, every key is at its position.
#[derive(Clone, Copy)]
pub(crate) struct Tree<'a> {
    nodes: &'a [Node],
    first_key: usize,
}

pub(crate) fn check(parents: &[Option<usize>], keys: usize) -> Result<()> {
    let nodes = parents.len();
    ensure!(nodes <= keys, Shape, "the tree has {nodes} nodes, but there are {keys} keys");
    for (node, &parent) in parents.iter().enumerate() {
        ensure!(
            parent < Some(node),
            Index,
            "parents[{node}] is {parent:?}, but a parent must come before its child"
        );
    }
    Ok(())
}

/// Adds a node for each of `parents`, which have passed [`check`].
pub(crate) fn extend(nodes: &mut Vec<Node>, parents: &[Option<usize>]) {
    let first = nodes.len();
    for &parent in parents {
        let depth = parent.map_or(0, |parent| nodes[first + parent].depth + 1);
        nodes.push(Node { parent, depth });
    }
}

impl<'a> Tree<'a> {
    #[inline]
    pub(crate) fn new(nodes: &'a [Node], keys: usize) -> Self {
        Self { nodes, first_key: keys - nodes.len() }
    }

    #[inline]
    fn node_at(&self, key: i128) -> Option<usize> {
        usize::try_from(key - self.first_key as i128).ok().filter(|&node| node < self.nodes.len())
    }

    /// The position of a query whose own key is `key`.
    #[inline]
    pub(crate) fn position(&self, key: i128) -> i128 {
        self.node_at(key).map_or(key, |node| (self.first_key + self.nodes[node].depth) as i128)
    }

    /// The first position at which some branch has another key.
    pub(crate) fn first_fork(&self) -> Option<usize> {
        let displaced = self.nodes.iter().enumerate().filter(|(index, node)| node.depth != *index);
        displaced.map(|(_, node)| self.first_key + node.depth).min()
    }

    /// The key at each of `N` positions from `first`, on the branch that ends at `key`.
    pub(crate) fn branch<const N: usize>(&self, key: i128, first: usize) -> [usize; N] {
        let mut keys = std::array::from_fn(|index| first + index);
        for node in std::iter::successors(self.node_at(key), |&node| self.nodes[node].parent) {
            let Some(index) = (self.first_key + self.nodes[node].depth).checked_sub(first) else {
                break;
            };
            if let Some(key) = keys.get_mut(index) {
                *key = self.first_key + node;
            }
        }
        keys
    }
}
