//! The handle of a node.

/// A node of a [`Graph`](crate::Graph), and the tensor that it produces. Earlier nodes have lower values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// The node's position in its graph, for tables of length [`Graph::size`](crate::Graph::size).
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
