//! Gives each input a fixed shape, from the model and from the user.

use std::collections::BTreeMap;

use hexlift_diag::{Code, Error, ErrorKind, Finding, Hint, Result};

/// The size of an axis, as a file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// A number.
    Fixed(usize),
    /// It is dynamic, and may have a symbol.
    Open(Option<String>),
}

impl Dim {
    pub(crate) fn fixed(&self) -> Option<usize> {
        if let Self::Fixed(size) = self {
            Some(*size)
        } else {
            None
        }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        if let Self::Open(symbol) = self {
            symbol.as_deref()
        } else {
            None
        }
    }
}

/// An input as the file declares it, before the user's sizes are applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredInput {
    /// Its name.
    pub name: String,
    /// Whether the file gives every size.
    pub has_fixed_shape: bool,
    /// The names of its dynamic dimensions.
    pub symbols: Vec<String>,
    dims: Option<Vec<Dim>>,
}

impl DeclaredInput {
    /// It has no `dims` if the file does not give its rank.
    pub fn new(name: &str, dims: Option<Vec<Dim>>) -> Self {
        let symbols = dims.iter().flatten().filter_map(Dim::name);
        Self {
            name: name.to_owned(),
            has_fixed_shape: dims
                .as_ref()
                .is_some_and(|dims| dims.iter().all(|dim| dim.fixed().is_some())),
            symbols: symbols.map(str::to_owned).collect(),
            dims,
        }
    }

    /// Its sizes, if the file gives its rank.
    pub fn dims(&self) -> Option<&[Dim]> {
        self.dims.as_deref()
    }
}

/// Sizes for a model's dynamic dimensions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputShapes {
    /// Whole shapes, by input name. They also fix the symbols in that input's shape.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// Sizes, by symbol.
    pub dims: BTreeMap<String, usize>,
}

/// The shape of each input.
pub(crate) fn fix_shapes(inputs: &[DeclaredInput], given: &InputShapes) -> Result<Vec<Vec<usize>>> {
    let symbols = inputs
        .iter()
        .flat_map(|input| input.dims().unwrap_or_default())
        .filter_map(Dim::name);
    check_known(
        "a shape",
        "input",
        given.shapes.keys(),
        inputs.iter().map(|input| input.name.as_str()).collect(),
    )?;
    check_known("a size", "dynamic dimension", given.dims.keys(), symbols.collect())?;

    let mut sizes: BTreeMap<&str, usize> = given
        .dims
        .iter()
        .map(|(symbol, &size)| (symbol.as_str(), size))
        .collect();
    for input in inputs {
        if let Some(shape) = given.shapes.get(&input.name) {
            bind_symbols(input, shape, &mut sizes)?;
        }
    }
    let mut shapes = Vec::new();
    let mut dynamic = Vec::new();
    for input in inputs {
        let size = |dim: &Dim| dim.fixed().or_else(|| sizes.get(dim.name()?).copied());
        match given
            .shapes
            .get(&input.name)
            .cloned()
            .or_else(|| input.dims()?.iter().map(size).collect())
        {
            Some(shape) => shapes.push(shape),
            None => dynamic.push(dynamic_shape(input, size)),
        }
    }
    if dynamic.is_empty() {
        Ok(shapes)
    } else {
        Err(Error::new(ErrorKind::BadInput, dynamic))
    }
}

fn describe(dims: &[Dim]) -> String {
    let text = |dim: &Dim| {
        dim.fixed()
            .map_or_else(|| dim.name().unwrap_or("?").to_owned(), |size| size.to_string())
    };
    format!("[{}]", dims.iter().map(text).collect::<Vec<_>>().join(", "))
}

fn check_known<'a>(
    what_is_given: &str,
    what: &str,
    mut given: impl Iterator<Item = &'a String>,
    mut known: Vec<&str>,
) -> Result<()> {
    let Some(unknown) = given.find(|name| !known.contains(&name.as_str())) else {
        return Ok(());
    };
    known.sort_unstable();
    known.dedup();
    let fix = if known.is_empty() {
        Hint::OmitShapes.into()
    } else {
        format!("Use one of: {}.", known.join(", "))
    };
    Err(Error::bad_input(
        Code::ShapeMismatch,
        format!("{what_is_given} is given for `{unknown}`, but the model has no such {what}"),
        fix,
    ))
}

fn bind_symbols<'a>(input: &'a DeclaredInput, shape: &[usize], sizes: &mut BTreeMap<&'a str, usize>) -> Result<()> {
    let Some(dims) = input.dims() else { return Ok(()) };
    let conflict = |why: String, fix: String| {
        Error::bad_input(
            Code::ShapeMismatch,
            format!("`{}` cannot be {shape:?}: {why}", input.name),
            fix,
        )
    };
    if dims.len() != shape.len()
        || dims
            .iter()
            .zip(shape)
            .any(|(dim, &size)| dim.fixed().is_some_and(|fixed| fixed != size))
    {
        let fix = "Only dynamic dimensions can be set. For other sizes, export the model again.";
        return Err(conflict(
            format!("the model declares {}", describe(dims)),
            fix.to_owned(),
        ));
    }
    for (symbol, &size) in dims
        .iter()
        .zip(shape)
        .filter_map(|(dim, size)| Some((dim.name()?, size)))
    {
        let bound = *sizes.entry(symbol).or_insert(size);
        if bound != size {
            return Err(conflict(
                format!("`{symbol}` is {bound} elsewhere"),
                Hint::OneSizePerSymbol.into(),
            ));
        }
    }
    Ok(())
}

/// Says which sizes would fix an input's shape.
fn dynamic_shape(input: &DeclaredInput, size: impl Fn(&Dim) -> Option<usize>) -> Finding {
    let Some(dims) = input.dims() else {
        let fix = Hint::SetShape(format!("{}=N,N,...", input.name));
        return Finding::error(
            Code::DynamicShape,
            format!("input `{}` has no declared shape", input.name),
            fix,
        );
    };
    // A batch of one is nearly always what is wanted; any other size is the user's to choose.
    let suggestion = |axis: usize| {
        size(&dims[axis])
            .or((axis == 0).then_some(1))
            .map_or("N".to_owned(), |size| size.to_string())
    };
    let dynamic: Vec<usize> = (0..dims.len()).filter(|&axis| size(&dims[axis]).is_none()).collect();
    let by_symbol = dynamic
        .iter()
        .map(|&axis| Some(format!("{}={}", dims[axis].name()?, suggestion(axis))));
    let fix = by_symbol
        .collect::<Option<Vec<_>>>()
        .map(Hint::SetDimensions)
        .unwrap_or_else(|| {
            Hint::SetShape(format!(
                "{}={}",
                input.name,
                (0..dims.len()).map(suggestion).collect::<Vec<_>>().join(",")
            ))
        });
    let message = format!(
        "input `{}` has the dynamic shape {}, and the NPU needs fixed sizes",
        input.name,
        describe(dims)
    );
    Finding::error(Code::DynamicShape, message, fix)
}
