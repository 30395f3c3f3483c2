//! An artifact at its target, and the libraries that it needs there.

use std::path::Path;

use hexlift_artifact::{Content, Context, Item, Manifest, QNN};
use hexlift_diag::{Finding, Result};
use hexlift_target::BuildId;

use crate::{
    genie::check_is_finished,
    libraries::{LibrarySet, Wanted, skel_name, stub_name},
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
        if is_language_model(&item) {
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

    /// What it needs of a device's libraries.
    pub fn wanted(&self) -> Wanted {
        Wanted {
            names: [self.needs.clone(), self.stub_and_skel()].concat(),
            made_by: self.newest_build().map(|build| build.version),
        }
    }

    /// The newest build that made one of its contexts.
    pub fn newest_build(&self) -> Option<BuildId> {
        let contexts = self.item.flattened().flat_map(|item| &item.contexts);
        contexts.filter_map(Context::build_id).max_by_key(|build| build.version)
    }

    pub fn is_language_model(&self) -> bool {
        is_language_model(&self.item)
    }

    /// Whether LiteRT is to load any of its contexts.
    pub fn is_for_litert(&self) -> bool {
        let mut items = self.item.flattened();
        items.any(|item| matches!(item.content, Content::LiteRt) && !item.contexts.is_empty())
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

fn is_language_model(item: &Item) -> bool {
    item.flattened()
        .any(|item| matches!(item.content, Content::GenieBundle(_)))
}

pub(crate) fn compiles_on_device(item: &Item) -> bool {
    let mut partitions = item.methods.iter().flat_map(|method| &method.partitions);
    matches!(item.content, Content::Dlc { .. } if item.contexts.is_empty())
        || partitions.any(|partition| partition.backend == QNN && partition.contexts.is_empty())
}
