//! Takes the sizes that the user left open from the shapes of the data.

use std::collections::{BTreeMap, BTreeSet};

use hexlift_diag::{Code, Error, Hint, Result};

use crate::shapes::{DeclaredInput, Dim, InputShapes};

/// The names and shapes of the arrays in one file of data. A picture, a recording or a line of text has none.
pub type ArrayShapes = Vec<(String, Vec<usize>)>;

/// The sizes that the data tells of a model's inputs, and that are not `given`.
pub fn sizes_from_data(inputs: &[DeclaredInput], given: &InputShapes, files: &[ArrayShapes]) -> Result<InputShapes> {
    let shaped = inputs.iter().filter(|input| given.shapes.contains_key(&input.name));
    let mut known: BTreeSet<&str> = shaped
        .flat_map(|input| input.dims().unwrap_or_default())
        .filter_map(Dim::name)
        .collect();
    known.extend(given.dims.keys().map(String::as_str));

    let mut dims = BTreeMap::<&str, BTreeSet<usize>>::new();
    let mut shapes = BTreeMap::<&str, BTreeSet<Vec<usize>>>::new();
    for (position, input) in inputs.iter().enumerate() {
        if input.has_fixed_shape || given.shapes.contains_key(&input.name) {
            continue;
        }
        let declared = input.dims().unwrap_or_default();
        let is_open = |symbol: &&str| !known.contains(symbol);
        for arrays in files {
            if arrays.is_empty() {
                // It is one sample.
                if let Some(batch) = declared
                    .first()
                    .filter(|_| declared.len() > 1)
                    .and_then(Dim::name)
                    .filter(is_open)
                {
                    dims.entry(batch).or_default().insert(1);
                }
                continue;
            }
            let is_for_it = |(name, _): &&(String, _)| {
                *name == input.name || *name == format!("arr_{position}") || (arrays.len() == 1 && inputs.len() == 1)
            };
            let Some(shape) = arrays
                .iter()
                .find(is_for_it)
                .and_then(|(_, shape)| of_one_sample(input, shape))
            else {
                continue;
            };
            for (symbol, &size) in declared
                .iter()
                .zip(&shape)
                .filter_map(|(dim, size)| Some((dim.name().filter(is_open)?, size)))
            {
                dims.entry(symbol).or_default().insert(size);
            }
            if input.dims().is_none() || declared.iter().any(|dim| dim.fixed().is_none() && dim.name().is_none()) {
                let size = |(axis, size): (usize, usize)| {
                    declared
                        .get(axis)
                        .and_then(|dim| given.dims.get(dim.name()?).copied())
                        .unwrap_or(size)
                };
                shapes
                    .entry(&input.name)
                    .or_default()
                    .insert(shape.into_iter().enumerate().map(size).collect());
            }
        }
    }

    let list = |sizes: &mut dyn Iterator<Item = &usize>| Vec::from_iter(sizes.map(usize::to_string)).join(",");
    let mut found = InputShapes::default();
    for (symbol, mut sizes) in dims {
        if sizes.len() > 1 {
            const SUGGESTED: usize = 4;
            let longest = Vec::from_iter(sizes.iter().skip(sizes.len().saturating_sub(SUGGESTED)));
            let message = format!(
                "the data has {} sizes for `{symbol}`, and each graph has one",
                sizes.len()
            );
            let fix = Hint::SetDimensions(vec![format!("{symbol}={}", list(&mut longest.into_iter()))]);
            return Err(Error::bad_input(Code::DynamicShape, message, fix));
        }
        found
            .dims
            .extend(sizes.pop_first().map(|size| (symbol.to_owned(), size)));
    }
    for (input, mut all) in shapes {
        let largest = all.pop_last().expect("it has an entry");
        if !all.is_empty() {
            let message = format!(
                "the data has {} shapes for `{input}`, and the graph has one",
                all.len() + 1
            );
            let fix = Hint::SetShape(format!("{input}={}", list(&mut largest.iter())));
            return Err(Error::bad_input(Code::DynamicShape, message, fix));
        }
        found.shapes.insert(input.to_owned(), largest);
    }
    Ok(found)
}

/// An array may be a stack of samples, or lack a batch of one. `None` if it contradicts what the model declares.
fn of_one_sample(input: &DeclaredInput, array: &[usize]) -> Option<Vec<usize>> {
    let Some(declared) = input.dims() else {
        return Some(array.to_vec());
    };
    let mut shape = match array.len().checked_sub(declared.len()) {
        Some(extra @ 0..=1) => array[extra..].to_vec(),
        None if array.len() + 1 == declared.len() => [&[1], array].concat(),
        _ => return None,
    };
    // More rows than a fixed batch has are a stack too.
    if let Some(batch) = declared.first().and_then(Dim::fixed) {
        shape[0] = batch;
    }
    let fits = declared
        .iter()
        .zip(&shape)
        .all(|(dim, &size)| dim.fixed().is_none_or(|fixed| fixed == size));
    fits.then_some(shape)
}
