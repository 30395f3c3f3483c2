//! Feeds any bytes to the readers of artifacts and of `.tflite` models, which must neither panic, hang nor allocate much.

#![no_main]

use std::io::Write;

use hexlift_artifact::Item;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    if bytes.get(4..8) == Some(b"TFL3") {
        for model in hexlift_frontend::open(file.path()).iter().flatten() {
            drop(model.import(&Default::default(), &Default::default()));
        }
    }
    for item in Item::open(file.path()).iter().flat_map(Item::flattened) {
        item.contexts.iter().for_each(|context| drop((context.build_id(), context.stated_size())));
        for partition in item.methods.iter().flat_map(|method| &method.partitions) {
            drop(partition.bind(&["input_1_a", "input_0_b"], &["output_c"]));
            assert!(item.contexts.get(partition.contexts.clone()).is_some());
        }
    }
});
