//! Which copies of Qualcomm's libraries the loader really chose.

use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Those that are mapped now, and those that were at any earlier call.
pub(crate) fn note_libraries() -> Vec<String> {
    let maps = fs_err::read_to_string("/proc/self/maps").unwrap_or_default();
    let paths = maps.lines().filter_map(|line| line.get(line.find('/')?..));
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    seen.extend(
        paths
            .filter(|path| {
                ["/libQnn", "/libGenie", "/libcdsprpc"]
                    .iter()
                    .any(|name| path.contains(name))
            })
            .map(str::to_owned),
    );
    seen.iter().cloned().collect()
}
