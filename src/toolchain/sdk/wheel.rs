//! Installs the libraries from a pinned wheel.

use std::{
    io::{self, BufReader, BufWriter},
    path::{Path, PathBuf},
};

use hexlift_artifact::{FileDigest, Hasher};
use hexlift_diag::{Code, Error, Result};
use hexlift_target::{Os, Release, Wheel};

use super::{
    download, folder, host,
    store::{LITERT, REFERENCES, Record, device_entry, sdk_entry},
};
use crate::{event::Event, toolchain::Toolchain};

pub(super) const LITERT_LIBRARY: &str = "ai_edge_litert/libLiteRt.so";

/// What to take from a wheel, and where to put it.
pub(super) struct Package {
    title: String,
    pub wheel: &'static Wheel,
    /// Relative to the home folder.
    entry: PathBuf,
    /// The beginnings of the paths to unpack.
    members: &'static [&'static str],
    /// Whose licence applies, and the member that holds it.
    licence: (&'static str, &'static str),
    is_sdk: bool,
    /// Libraries for a device are only read and copied here.
    runs_here: bool,
}

pub(super) fn qairt(release: &'static Release) -> Package {
    Package {
        title: format!("QAIRT {}", release.version),
        wheel: &release.wheel,
        entry: sdk_entry(release.version),
        // The libraries find their C++ runtime in the sibling folder.
        members: &[
            "onnxruntime_qnn/libQnnHtp",
            "onnxruntime_qnn/libQnnSystem.so",
            "onnxruntime_qnn/libGenie.so",
            "onnxruntime_qnn/ThirdPartyNotices.txt",
            "onnxruntime_qnn.libs/",
        ],
        licence: ("Qualcomm's licence", "onnxruntime_qnn/Qualcomm_LICENSE.pdf"),
        is_sdk: true,
        runs_here: true,
    }
}

pub(super) fn board(release: &'static Release) -> Package {
    Package {
        title: format!("QAIRT {} for Linux boards", release.version),
        wheel: &release.board_wheel,
        entry: device_entry(Os::Linux, release.version),
        is_sdk: false,
        runs_here: false,
        ..qairt(release)
    }
}

pub(super) fn onnx_runtime() -> Package {
    let wheel = Wheel::onnx_runtime();
    Package {
        title: format!("ONNX Runtime {}", wheel.version),
        wheel,
        entry: Path::new(REFERENCES).join(&wheel.version),
        members: &["onnxruntime/capi/libonnxruntime", "onnxruntime/ThirdPartyNotices.txt"],
        licence: ("Microsoft's MIT licence", "onnxruntime/LICENSE"),
        is_sdk: false,
        runs_here: true,
    }
}

pub(super) fn litert() -> Package {
    let wheel = Wheel::litert();
    Package {
        title: format!("LiteRT {}", wheel.version),
        wheel,
        entry: Path::new(LITERT).join(&wheel.version),
        members: &[LITERT_LIBRARY],
        licence: ("The Apache licence", "ai_edge_litert-2.3.0.dist-info/licenses/LICENSE"),
        is_sdk: false,
        runs_here: true,
    }
}

/// Installs a package unless it is there, from `file` or else by downloading it. Returns its folder.
pub(super) fn install(toolchain: &Toolchain, package: &Package, file: Option<&Path>) -> Result<PathBuf> {
    let entry = toolchain.settings.home.join(&package.entry);
    let title = &package.title;
    if Record::is_usable(&entry)? {
        return Ok(entry);
    }
    if package.runs_here {
        host::check_system()?;
        // The CPU reference runs on an older glibc, where it is of use beside a user's own SDK.
        let serves_own_sdk = || !package.is_sdk && toolchain.installed_sdks().is_ok_and(|sdks| !sdks.is_empty());
        host::check_glibc().or_else(|error| if serves_own_sdk() { Ok(()) } else { Err(error) })?;
    }
    if toolchain.settings.offline && file.is_none() {
        let fix = format!("Run without --offline. {}", download::by_hand(package.wheel));
        return Err(Error::bad_input(
            Code::SdkNotInstalled,
            format!("{title} is not installed, and --offline forbids a download"),
            fix,
        ));
    }
    let change = toolchain.store().begin_change()?;
    if Record::is_usable(&entry)? {
        return Ok(entry);
    }
    toolchain.report(Event::Notice(&format!(
        "Installing {title} from {}",
        package.wheel.file_name()
    )));
    let file = file.map_or_else(
        || download::download(toolchain, package.wheel, change.scratch.path()),
        |file| Ok(file.to_owned()),
    )?;
    let found = FileDigest::of_file(&file)?.sha256;
    if found != package.wheel.sha256 {
        let message = format!(
            "the download of {title} has the SHA-256 {found}, not {}",
            package.wheel.sha256
        );
        return Err(Error::bad_input(
            Code::SdkDownloadFailed,
            message,
            "Check which package index pip is set to use.",
        ));
    }
    toolchain.report(Event::Stage(&format!("Unpacking {title}")));
    let mut record = unpack(&file, package, &change.new_entry())?;
    if package.is_sdk {
        record.build_id = Some(folder::open(&change.new_entry())?.build_id);
    }
    change.commit(record, &entry)?;
    let (licence, text) = package.licence;
    toolchain.report(Event::Notice(&format!(
        "{title} is not part of hexlift. {licence} applies: {}",
        entry.join(text).display()
    )));
    Ok(entry)
}

/// The archive matched its pinned hash, so its paths and sizes can be trusted.
fn unpack(wheel: &Path, package: &Package, folder: &Path) -> io::Result<Record> {
    let mut archive = zip::ZipArchive::new(BufReader::new(fs_err::File::open(wheel)?))?;
    let mut record = Record::default();
    for index in 0..archive.len() {
        let mut member = archive.by_index(index)?;
        let name = member.name()?.into_owned();
        if member.is_file()
            && (name == package.licence.1 || package.members.iter().any(|start| name.starts_with(start)))
        {
            let path = folder.join(&name);
            fs_err::create_dir_all(path.parent().expect("it is inside the folder"))?;
            let mut file = BufWriter::with_capacity(1 << 20, Hasher::new(fs_err::File::create(path)?));
            io::copy(&mut member, &mut file)?;
            record.files.insert(name, file.into_inner()?.finish());
        }
    }
    Ok(record)
}
