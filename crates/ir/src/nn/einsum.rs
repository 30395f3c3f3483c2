//! Einsum, as sums and batched matrix products from left to right.

use crate::{ensure, error::Result, graph::Graph, ops::Reduction, value::Value};

/// A letter's code. The axes under an ellipsis count down from -1, so that they align at the right and sort first.
type Label = i32;

struct Term {
    value: Value,
    labels: Vec<Label>,
}

fn labels(text: &str, ellipsis_axes: usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    ensure!(
        before.chars().chain(after.chars()).all(|c| c.is_ascii_alphabetic()),
        "`{text}` is not a valid term"
    );
    let hidden = if text.contains("...") {
        -(ellipsis_axes as Label)..0
    } else {
        0..0
    };
    Ok(before
        .bytes()
        .map(Label::from)
        .chain(hidden)
        .chain(after.bytes().map(Label::from))
        .collect())
}

/// Evaluates an equation in NumPy's notation, such as `bij,bjk->bik`. It may have ellipses, and omit the result.
pub fn einsum(g: &mut Graph, equation: &str, inputs: &[Value]) -> Result<Value> {
    let equation = equation.replace(' ', "");
    let (left, right) = equation
        .split_once("->")
        .map_or((&*equation, None), |(left, right)| (left, Some(right)));
    ensure!(
        left.split(',').count() == inputs.len(),
        "`{equation}` is not for {} inputs",
        inputs.len()
    );
    let mut terms = Vec::new();
    for (text, value) in left.split(',').zip(inputs.iter().copied()) {
        let labels = labels(text, (g.rank(value) + "...".len()).saturating_sub(text.len()))?;
        ensure!(labels.len() == g.rank(value), "`{text}` does not fit {}", g.ty(value));
        terms.push(Term { value, labels });
    }
    let mut all: Vec<Label> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let wanted = match right {
        Some(text) => labels(
            text,
            all.first().map_or(0, |&lowest| lowest.min(0).unsigned_abs() as usize),
        )?,
        None => all
            .chunk_by(Label::eq)
            .filter(|same| same.len() == 1 || same[0] < 0)
            .map(|same| same[0])
            .collect(),
    };
    let is_new = |index: usize| all.contains(&wanted[index]) && !wanted[..index].contains(&wanted[index]);
    ensure!(
        (0..wanted.len()).all(is_new),
        "the result of `{equation}` has a label twice, or one that no input has"
    );

    let terms = terms
        .into_iter()
        .map(|term| term.with_distinct_labels(g))
        .collect::<Result<Vec<_>>>()?;
    let needed_after = |index: usize| {
        Vec::from_iter(
            terms[index + 1..]
                .iter()
                .flat_map(|term| &term.labels)
                .chain(&wanted)
                .copied(),
        )
    };
    let mut result = terms[0].summed_to(g, &needed_after(0))?;
    for (index, term) in terms.iter().enumerate().skip(1) {
        let needed = needed_after(index);
        let term = term.summed_to(g, &[&needed[..], &result.labels].concat())?;
        result = result.contract(g, &term, &needed)?;
    }
    let (value, sizes) = result.grouped(g, &Vec::from_iter(wanted.chunks(1)))?;
    g.reshape(value, &sizes.concat())
}

impl Term {
    /// Takes diagonals, and drops unit axes, which broadcast.
    fn with_distinct_labels(mut self, g: &mut Graph) -> Result<Self> {
        let first_of = |labels: &[Label], axis: usize| labels[..axis].iter().position(|&label| label == labels[axis]);
        while let Some((first, second)) =
            (0..self.labels.len()).find_map(|axis| Some((first_of(&self.labels, axis)?, axis)))
        {
            let shape = g.shape(self.value);
            let label = self.labels[first];
            ensure!(
                shape[first] == shape[second],
                "a repeated label has two sizes in {shape:?}"
            );
            let others: Vec<usize> = (0..shape.len())
                .filter(|axis| ![first, second].contains(axis))
                .collect();
            let moved = g.transpose(self.value, &[&others[..], &[first, second]].concat())?;
            let sizes = others.iter().map(|&axis| shape[axis]).chain([shape[first].pow(2)]);
            let squares = g.reshape(moved, &Vec::from_iter(sizes))?;
            self.value = g.take(
                squares,
                others.len(),
                &Vec::from_iter((0..shape[first]).map(|i| i * (shape[first] + 1))),
            )?;
            self.labels = others.iter().map(|&axis| self.labels[axis]).chain([label]).collect();
        }
        let (labels, shape): (_, Vec<_>) = self
            .labels
            .into_iter()
            .zip(g.shape(self.value))
            .filter(|&(_, size)| size != 1)
            .unzip();
        Ok(Self {
            value: g.reshape(self.value, &shape)?,
            labels,
        })
    }

    fn summed_to(&self, g: &mut Graph, needed: &[Label]) -> Result<Self> {
        let axes: Vec<usize> = (0..self.labels.len())
            .filter(|&axis| !needed.contains(&self.labels[axis]))
            .collect();
        let sum = g.reduce(Reduction::Sum, self.value, &axes)?;
        let value = g.squeeze(sum, &axes)?;
        Ok(Self {
            value,
            labels: self
                .labels
                .iter()
                .copied()
                .filter(|label| needed.contains(label))
                .collect(),
        })
    }

    /// The tensor with one axis for each group of labels, and the sizes of the labels. A label that the term lacks has size 1.
    fn grouped(&self, g: &mut Graph, groups: &[&[Label]]) -> Result<(Value, Vec<Vec<usize>>)> {
        let axis = |label: &Label| self.labels.iter().position(|own| own == label);
        let size = |label: &Label| axis(label).map_or(1, |axis| g.ty(self.value).shape[axis]);
        let sizes: Vec<Vec<usize>> = groups.iter().map(|group| group.iter().map(size).collect()).collect();
        let ordered = g.transpose(self.value, &Vec::from_iter(groups.concat().iter().filter_map(axis)))?;
        Ok((
            g.reshape(
                ordered,
                &Vec::from_iter(sizes.iter().map(|group| group.iter().product())),
            )?,
            sizes,
        ))
    }

    fn contract(&self, g: &mut Graph, other: &Self, needed: &[Label]) -> Result<Self> {
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            self.labels.iter().partition(|label| other.labels.contains(label));
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<Label> = other
            .labels
            .iter()
            .copied()
            .filter(|label| !shared.contains(label))
            .collect();
        let (a, a_sizes) = self.grouped(g, &[&batch, &rows, &inner])?;
        let (b, b_sizes) = other.grouped(g, &[&batch, &inner, &columns])?;
        ensure!(
            a_sizes[0] == b_sizes[0] && a_sizes[2] == b_sizes[1],
            "a label has two sizes"
        );
        let product = if inner.is_empty() {
            g.mul(a, b)?
        } else {
            g.matmul(a, b)?
        };
        let value = g.reshape(product, &[&a_sizes[0][..], &a_sizes[1], &b_sizes[2]].concat())?;
        Ok(Self {
            value,
            labels: [batch, rows, columns].concat(),
        })
    }
}
