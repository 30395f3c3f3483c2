//! Reads a program of any release since 0.3.

use std::{cmp::Ordering, collections::HashMap, ops::Range};

use hexlift_diag::{Code, Error, Result};
use hexlift_flatbuffer::{Buffer, Malformed, Table};
use hexlift_target::PteLayout;
use hexlift_tensor::TensorType;

use super::{BACKEND_ID, HEADER_MAGIC, SPEC_KEY, payload, slots::*, spec};
use crate::{Blob, Content, Context, Extent, Item, Method, Partition, QNN, Value, method::Arguments};

const WHAT: &str = "an ExecuTorch program";

pub(crate) fn read(blob: &Blob) -> Result<Item> {
    if blob[4..8] != *b"ET12" {
        let message = format!(
            "`{}` is an ExecuTorch program of a format other than ET12",
            blob.path().display()
        );
        return Err(Error::bad_input(
            Code::ArtifactUnreadable,
            message,
            "Upgrade hexlift, or export it with 0.3 or later.",
        ));
    }
    let read = || {
        let header = Header::read(blob)?;
        let buffer = Buffer::new(&blob[..header.program_bytes]);
        let root = buffer.root()?;
        let mut reader = Reader {
            blob,
            segments: header.segments(blob, root)?,
            inline_payloads: root.tables(program::INLINE_PAYLOADS)?,
            contexts: Vec::new(),
            seen: HashMap::new(),
            layout: None,
        };
        let methods = root
            .tables(program::METHODS)?
            .into_iter()
            .map(|method| reader.method(method));
        let methods = methods.collect::<Result<Vec<_>, _>>()?;
        if methods.is_empty() {
            return Err(Malformed("it has no method").into());
        }
        Ok(Item {
            methods,
            contexts: reader.contexts,
            ..Item::new(blob, Content::Pte { layout: reader.layout })
        })
    };
    read().map_err(|problem| match problem {
        Problem::Damaged(why) => blob.damaged(WHAT, why),
        Problem::Other(error) => error,
    })
}

enum Problem {
    Damaged(String),
    Other(Error),
}

impl From<Malformed> for Problem {
    fn from(why: Malformed) -> Self {
        Self::Damaged(why.to_string())
    }
}

/// What follows the identifier in a file that has segments.
struct Header {
    program_bytes: usize,
    segment_base: u64,
    /// ExecuTorch writes this size from 1.0 on.
    segment_bytes: Option<u64>,
}

impl Header {
    fn read(file: &[u8]) -> Result<Self, Problem> {
        if file.get(8..12) != Some(HEADER_MAGIC) {
            return Ok(Self {
                program_bytes: file.len(),
                segment_base: 0,
                segment_bytes: None,
            });
        }
        let number = |offset: usize| {
            let bytes = file
                .get(offset..)
                .and_then(<[u8]>::first_chunk)
                .ok_or(Malformed("it ends inside its header"));
            bytes.map(|&bytes| u64::from_le_bytes(bytes))
        };
        let header_bytes = number(8)? >> 32;
        let header = Self {
            program_bytes: number(16)? as usize,
            segment_base: number(24)?,
            segment_bytes: if header_bytes >= 32 { Some(number(32)?) } else { None },
        };
        let stated = header.segment_base.saturating_add(header.segment_bytes.unwrap_or(0));
        let stated = stated.max(header.program_bytes as u64);
        match (file.len() as u64).cmp(&stated) {
            Ordering::Less => Err(wrong_size(file, stated)),
            Ordering::Greater if header.segment_bytes.is_some() => Err(wrong_size(file, stated)),
            _ => Ok(header),
        }
    }

    fn segments(&self, file: &Blob, root: Table) -> Result<Vec<Range<u64>>, Problem> {
        /// Older writers may pad the file to a page.
        const PADDING: u64 = 4096;
        let range = |table: Table| {
            let start = self.segment_base.saturating_add(table.u64(segment::OFFSET)?);
            Ok(start..start.saturating_add(table.u64(segment::SIZE)?))
        };
        let segments = root
            .tables(program::SEGMENTS)?
            .into_iter()
            .map(range)
            .collect::<Result<Vec<_>, Malformed>>()?;
        let end = segments.iter().map(|range| range.end).max().unwrap_or(0);
        let size = file.len() as u64;
        if end > size || (self.segment_base > 0 && size > end.max(self.segment_base).next_multiple_of(PADDING)) {
            return Err(wrong_size(file, end));
        }
        Ok(segments)
    }
}

fn wrong_size(file: &[u8], stated: u64) -> Problem {
    Problem::Damaged(format!("it has {} bytes, and says that it has {stated}", file.len()))
}

struct Reader<'a> {
    blob: &'a Blob,
    segments: Vec<Range<u64>>,
    inline_payloads: Vec<Table<'a, 'a>>,
    contexts: Vec<Context>,
    /// Methods share a payload if they are graphs of one context.
    seen: HashMap<Extent, Range<usize>>,
    layout: Option<PteLayout>,
}

fn element<T: Clone>(items: &[T], index: u32) -> Result<T, Malformed> {
    items
        .get(index as usize)
        .cloned()
        .ok_or(Malformed("an index points outside its list"))
}

impl Reader<'_> {
    fn method(&mut self, table: Table) -> Result<Method, Problem> {
        let values = table.tables(method::VALUES)?;
        let operators = table.tables(method::OPERATORS)?;
        let delegates = table.tables(method::DELEGATES)?;
        let values_of = |list: Table, slot| -> Result<Vec<Value>, Malformed> {
            list.u32s(slot)?
                .into_iter()
                .map(|index| value(element(&values, index)?, index))
                .collect()
        };
        let mut method = Method {
            name: table.text(method::NAME)?,
            inputs: values_of(table, method::INPUTS)?,
            outputs: values_of(table, method::OUTPUTS)?,
            ..Method::default()
        };
        for chain in table.tables(method::CHAINS)? {
            for instruction in chain.tables(chain::INSTRUCTIONS)? {
                let call = instruction.table(variant::VALUE)?;
                let operator = match instruction.u8(variant::TAG)? {
                    DELEGATE_CALL => {
                        let delegate = element(&delegates, call.u32(call::CALLEE)?)?;
                        let graph = table.text(method::NAME)?;
                        method
                            .partitions
                            .push(self.partition(delegate, graph, values_of(call, call::ARGUMENTS)?)?);
                        continue;
                    }
                    KERNEL_CALL => element(&operators, call.u32(call::CALLEE)?).and_then(operator_name)?,
                    FREE_CALL => continue,
                    _ => "control flow".to_owned(),
                };
                *method.cpu_operators.entry(operator).or_default() += 1;
            }
        }
        Ok(method)
    }

    fn partition(&mut self, delegate: Table, graph: String, values: Vec<Value>) -> Result<Partition, Problem> {
        let backend = delegate.text(delegate::ID)?;
        if backend != BACKEND_ID {
            let arguments = Arguments::Listed {
                values,
                foreign_names: true,
            };
            return Ok(Partition {
                backend,
                graph,
                contexts: 0..0,
                arguments,
            });
        }
        let payload = self.payload(delegate.table(delegate::PAYLOAD)?)?;
        let (body, wrapping) = payload::unwrap(&payload)?;
        let is_spec = |setting: &Table| setting.bytes(setting::KEY) == Ok(SPEC_KEY.as_bytes());
        let setting = delegate.tables(delegate::SPECS)?.into_iter().find(is_spec);
        let setting = setting.ok_or(Malformed("a QNN partition has no compile spec"))?;
        let spec = spec::read(setting.bytes(setting::VALUE)?, wrapping)?;
        self.layout.get_or_insert(spec.layout);

        if !self.seen.contains_key(payload.extent()) {
            let found = match Context::all_in(payload.narrow(body)).map_err(Problem::Other)? {
                Some(found) => found,
                None if spec.compiles_on_device => Vec::new(),
                None => return Err(Malformed("a QNN partition holds no context binary").into()),
            };
            // With several chips, the spec's first slot names only one of them.
            let stated_soc = if found.len() == 1 { spec.soc_model } else { None };
            let start = self.contexts.len();
            self.contexts.extend(found.into_iter().map(|context| Context {
                stated_soc,
                stated_fp16: spec.is_fp16,
                ..context
            }));
            self.seen.insert(payload.extent().clone(), start..self.contexts.len());
        }
        let arguments = Arguments::Listed {
            values,
            foreign_names: spec.has_foreign_binary,
        };
        Ok(Partition {
            backend: QNN.to_owned(),
            graph,
            contexts: self.seen[payload.extent()].clone(),
            arguments,
        })
    }

    fn payload(&self, reference: Table) -> Result<Blob, Malformed> {
        let index = reference.u32(reference::INDEX)?;
        if reference.u8(reference::LOCATION)? != IN_SEGMENT {
            return Ok(self
                .blob
                .narrow(element(&self.inline_payloads, index)?.bytes(inline_payload::BYTES)?));
        }
        let Range { start, end } = element(&self.segments, index)?;
        self.blob
            .slice(start, end - start)
            .ok_or(Malformed("a segment lies outside it"))
    }
}

fn operator_name(operator: Table) -> Result<String, Malformed> {
    let name = operator.text(operator::NAME)?;
    let overload = operator.text(operator::OVERLOAD)?;
    Ok(if overload.is_empty() {
        name
    } else {
        format!("{name}.{overload}")
    })
}

/// Two tensors with one name are views of the same memory.
fn value(table: Table, index: u32) -> Result<Value, Malformed> {
    let mut value = Value {
        id: format!("\0{index}"),
        name: None,
        ty: None,
        conversion: None,
    };
    if table.u8(variant::TAG)? == TENSOR_VALUE {
        let tensor = table.table(variant::VALUE)?;
        let code = tensor.u8(tensor::DTYPE)?;
        let sizes = tensor.u32s(tensor::SIZES)?;
        let shape: Vec<_> = sizes.into_iter().map(|size| size as usize).collect();
        let dtype = DTYPES.iter().find(|&&(known, _)| known == code);
        value.ty = dtype.map(|&(_, dtype)| TensorType::new(dtype, shape));
        if value.ty.as_ref().is_some_and(|ty| ty.bytes().is_none()) {
            return Err(Malformed("a tensor is larger than any memory"));
        }
        let name = tensor
            .optional_table(tensor::EXTRA)?
            .map(|extra| extra.text(extra::NAME))
            .transpose()?;
        value.name = name.filter(|name| !name.is_empty());
        value.id = value.name.clone().unwrap_or(value.id);
    }
    Ok(value)
}
