//! Identifies Qualcomm's libraries from their ELF headers and version strings, without running them.

use hexlift_diag::Result;
use hexlift_target::{BuildId, SdkVersion};
use object::{
    Endianness, FileKind, elf,
    read::elf::{Dyn, FileHeader},
};
use serde::Serialize;

use crate::Blob;

/// One of the SDK's libraries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Library {
    /// The name that it was built under, whatever its file is called.
    pub name: String,
    /// What it does.
    pub role: Role,
    /// The QAIRT release. `libQnnSystem.so` does not state one.
    pub sdk_version: Option<SdkVersion>,
    /// The exact build. `libQnnSystem.so`, Genie and the extensions do not state one.
    pub build_id: Option<String>,
    /// The HTP architecture that a Stub or Skel serves.
    pub htp_arch: Option<u32>,
    /// The system that it runs on.
    pub platform: Platform,
    /// The processor that it runs on: `aarch64`, `arm`, `x86_64`, `hexagon` or `unknown`.
    pub machine: &'static str,
}

/// What a [`Library`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// `libQnnHtp.so`, which apps call.
    Backend,
    /// `libQnnSystem.so`, which reads context binaries.
    System,
    /// The CPU's end of the channel to one HTP architecture.
    Stub,
    /// The DSP's end.
    Skel,
    /// The compiler that runs on a device.
    Prepare,
    /// The settings of `qnn-net-run` and Genie.
    Extensions,
    /// The runtime for language models.
    Genie,
    /// What LiteRT hands a context binary to.
    Dispatch,
    /// Another backend, such as the GPU's, or part of SNPE.
    Other,
}

/// What a [`Library`] runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Platform {
    /// Android's C library.
    Android,
    /// glibc.
    Linux,
    /// The DSP, under either system.
    Dsp,
}

const FAMILIES: [&str; 6] = [
    "libQnn",
    "libGenie",
    "libSnpe",
    "libSNPE",
    "libQairt",
    "libLiteRtDispatch_Qualcomm",
];

#[derive(Default)]
struct Linkage {
    machine: u16,
    flags: u32,
    soname: Option<String>,
    needs_bionic: bool,
}

impl Library {
    /// Returns `None` for an ELF file that is not Qualcomm's.
    pub(crate) fn read(blob: &Blob) -> Result<Option<Self>> {
        let is_qualcomms = |name: &String| FAMILIES.iter().any(|family| name.starts_with(family));
        let file_name = blob
            .path()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let linkage = match FileKind::parse(&**blob) {
            Ok(FileKind::Elf32) => Linkage::read::<elf::FileHeader32<Endianness>>(blob),
            _ => Linkage::read::<elf::FileHeader64<Endianness>>(blob),
        };
        let linkage = match linkage {
            Ok(linkage) => linkage,
            Err(error) if is_qualcomms(&file_name) => return Err(blob.damaged("a library", error)),
            Err(_) => return Ok(None),
        };
        let Some(name) = linkage.soname.or(Some(file_name)).filter(is_qualcomms) else {
            return Ok(None);
        };

        let (role, named_arch) = role_of(&name);
        let (machine, platform) = match linkage.machine {
            164 => ("hexagon", Platform::Dsp),
            183 => ("aarch64", Platform::Linux),
            62 => ("x86_64", Platform::Linux),
            40 => ("arm", Platform::Linux),
            _ => ("unknown", Platform::Linux),
        };
        // A Hexagon file's flags are its architecture, read as hexadecimal digits.
        let built_arch = if platform == Platform::Dsp {
            format!("{:x}", linkage.flags & 0xfff).parse().ok()
        } else {
            None
        };
        let build_id = BuildId::find(blob);
        Ok(Some(Self {
            name,
            role,
            sdk_version: build_id.as_ref().map(|id| id.version).or_else(|| stated_version(blob)),
            build_id: build_id.map(|id| id.text),
            htp_arch: built_arch.or(named_arch),
            platform: if linkage.needs_bionic && platform != Platform::Dsp {
                Platform::Android
            } else {
                platform
            },
            machine,
        }))
    }
}

impl Linkage {
    fn read<Elf: FileHeader<Endian = Endianness>>(bytes: &[u8]) -> object::Result<Self> {
        let header = Elf::parse(bytes)?;
        let endian = header.endian()?;
        let mut linkage = Self {
            machine: header.e_machine(endian).0,
            flags: header.e_flags(endian).0,
            ..Self::default()
        };
        let sections = header.sections(endian, bytes)?;
        let Some((entries, names)) = sections.dynamic(endian, bytes)? else {
            return Ok(linkage);
        };
        let names = sections.strings(endian, bytes, names)?;
        // Real files have a few dozen entries.
        for entry in entries.iter().take(1000) {
            match entry.tag(endian) {
                elf::DT_SONAME => linkage.soname = Some(String::from_utf8_lossy(entry.string(endian, names)?).into()),
                elf::DT_NEEDED => linkage.needs_bionic |= entry.string(endian, names)? == b"libc.so",
                _ => {}
            }
        }
        Ok(linkage)
    }
}

fn role_of(name: &str) -> (Role, Option<u32>) {
    let stem = name.split('.').next().unwrap_or(name);
    let arch = |suffix| stem.strip_prefix("libQnnHtpV")?.strip_suffix(suffix)?.parse().ok();
    match (stem, arch("Stub"), arch("Skel")) {
        (_, arch @ Some(_), _) => (Role::Stub, arch),
        (_, _, arch @ Some(_)) => (Role::Skel, arch),
        ("libQnnHtp", ..) => (Role::Backend, None),
        ("libQnnSystem", ..) => (Role::System, None),
        ("libQnnHtpPrepare", ..) => (Role::Prepare, None),
        ("libQnnHtpNetRunExtensions", ..) => (Role::Extensions, None),
        ("libGenie", ..) => (Role::Genie, None),
        ("libLiteRtDispatch_Qualcomm", ..) => (Role::Dispatch, None),
        _ => (Role::Other, None),
    }
}

fn stated_version(bytes: &[u8]) -> Option<SdkVersion> {
    const LABEL: &[u8] = b"AISW_VERSION: ";
    let text = bytes[memchr::memmem::find(bytes, LABEL)? + LABEL.len()..]
        .iter()
        .take(20);
    text.take_while(|byte| byte.is_ascii_digit() || **byte == b'.')
        .map(|&b| char::from(b))
        .collect::<String>()
        .parse()
        .ok()
}
