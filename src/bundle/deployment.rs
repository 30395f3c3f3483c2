//! An artifact at its target, and the libraries that it needs there.

use std::path::Path;

use hexlift_artifact::{Content, Item, Manifest, QNN};
use hexlift_diag::{Finding, Result};

use crate::{
    genie::check_is_finished,
    libraries::{LibrarySet, skel_name, stub_name},
    target::{Abi, ResolvedTarget},
    toolchain::sdk::{BACKEND, SYSTEM},
};

/// An artifact, and the target that it is to run on.
pub(crate) struct Deployment<'a> {
    pub target: &'a ResolvedTarget<'a>,
    pub item: Item,
    /// The file names of the libraries that it loads, besides the Stub and the Skel.
    pub needs: Vec<String>,
}

impl<'a> Deployment<'a> {
    /// Damage can make a file unreadable, so its manifest is asked first.
    pub fn open(path: &Path, target: &'a ResolvedTarget<'a>) -> Result<Self> {
        check_is_finished(path)?;
        Manifest::read_beside(path)?
            .iter()
            .try_for_each(|manifest| manifest.check(path))?;
        let item = Item::open(path)?;
        let mut needs = vec![BACKEND, SYSTEM];
        if item
            .flattened()
            .any(|item| matches!(item.content, Content::GenieBundle(_)))
        {
            needs.extend(["libGenie.so", "libQnnHtpNetRunExtensions.so"]);
        }
        if item.flattened().any(compiles_on_device) && target.abi() != Some(Abi::Emulator) {
            needs.push("libQnnHtpPrepare.so");
        }
        Ok(Self {
            target,
            item,
            needs: needs.into_iter().map(str::to_owned).collect(),
        })
    }

    /// An error for the artifact, or each artifact in the folder, whose build failed.
    pub fn failed_builds(&self) -> Result<Vec<Finding>> {
        let mut failures = Vec::new();
        for item in self.item.flattened() {
            failures.extend(Manifest::read_beside(&item.path)?.and_then(|manifest| manifest.failure(&item.path)));
        }
        Ok(failures)
    }

    /// The device picks these by its own architecture, whatever the artifact's is.
    pub fn stub_and_skel(&self) -> Vec<String> {
        self.target
            .soc
            .iter()
            .flat_map(|soc| [stub_name(soc.htp_arch), skel_name(soc.htp_arch)])
            .collect()
    }

    pub fn library_names(&self, set: &LibrarySet) -> Vec<String> {
        [
            self.needs.clone(),
            if set.is_emulator() {
                Vec::new()
            } else {
                self.stub_and_skel()
            },
        ]
        .concat()
    }
}

pub(crate) fn compiles_on_device(item: &Item) -> bool {
    let mut partitions = item.methods.iter().flat_map(|method| &method.partitions);
    matches!(item.content, Content::Dlc { .. } if item.contexts.is_empty())
        || partitions.any(|partition| partition.backend == QNN && partition.contexts.is_empty())
}
