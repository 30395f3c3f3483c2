//! Writes a FlatBuffer from a tree of numbered fields.

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset, field_index_to_field_offset};

/// The value in one slot of a table.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Field {
    U8(u8),
    U32(u32),
    U64(u64),
    Text(String),
    Texts(Vec<String>),
    Bytes(Vec<u8>),
    U32s(Vec<u32>),
    U64s(Vec<u64>),
    Table(Vec<(u16, Field)>),
    Tables(Vec<Vec<(u16, Field)>>),
}

type Offset = WIPOffset<UnionWIPOffset>;

/// A whole buffer with these fields in its root table, and an identifier of four letters.
pub fn finish(root: &[(u16, Field)], identifier: Option<&str>) -> Vec<u8> {
    let mut builder = FlatBufferBuilder::new();
    let root = table(&mut builder, root);
    builder.finish(root, identifier);
    builder.finished_data().to_vec()
}

fn table(builder: &mut FlatBufferBuilder, fields: &[(u16, Field)]) -> Offset {
    // What a table points to must be written before the table is begun.
    let offsets: Vec<_> = fields.iter().map(|(_, field)| out_of_line(builder, field)).collect();
    let start = builder.start_table();
    for ((slot, field), offset) in fields.iter().zip(offsets) {
        let slot = field_index_to_field_offset(*slot);
        match *field {
            Field::U8(number) => builder.push_slot_always(slot, number),
            Field::U32(number) => builder.push_slot_always(slot, number),
            Field::U64(number) => builder.push_slot_always(slot, number),
            _ => builder.push_slot_always(slot, offset.expect("it is not a number")),
        }
    }
    builder.end_table(start).as_union_value()
}

fn out_of_line(builder: &mut FlatBufferBuilder, field: &Field) -> Option<Offset> {
    Some(match field {
        Field::U8(_) | Field::U32(_) | Field::U64(_) => return None,
        Field::Text(text) => builder.create_string(text).as_union_value(),
        Field::Bytes(bytes) => builder.create_vector(bytes).as_union_value(),
        Field::U32s(numbers) => builder.create_vector(numbers).as_union_value(),
        Field::U64s(numbers) => builder.create_vector(numbers).as_union_value(),
        Field::Table(fields) => table(builder, fields),
        Field::Texts(texts) => {
            let texts: Vec<_> = texts.iter().map(|text| builder.create_string(text)).collect();
            builder.create_vector(&texts).as_union_value()
        }
        Field::Tables(tables) => {
            let tables: Vec<_> = tables.iter().map(|fields| table(builder, fields)).collect();
            builder.create_vector(&tables).as_union_value()
        }
    })
}
