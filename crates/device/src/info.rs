//! What a device is, and what it already has.

use hexlift_diag::Result;
use hexlift_target::{Os, Soc, SystemLibrary};

use crate::{Device, assignments};

/// Where the loader looks after `LD_LIBRARY_PATH`, for a program started from a shell.
const ANDROID_CPU: &str = "/system/lib64:/system_ext/lib64:/odm/lib64:/vendor/lib64:/product/lib64";
const LINUX_CPU: &str = "/usr/local/lib:/usr/lib/aarch64-linux-gnu:/usr/lib64:/usr/lib";

/// The facts about a device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The chip, if hexlift knows it.
    pub soc: Option<&'static Soc>,
    /// The kernel's number for the chip.
    pub soc_id: Option<u32>,
    /// What the system calls the chip.
    pub soc_name: Option<String>,
    /// The operating system.
    pub os: Os,
    /// The operating system's release.
    pub release: String,
    /// The processor, such as `aarch64`.
    pub machine: String,
    /// FastRPC's device files, and the heap for shared buffers.
    pub device_files: Vec<DeviceFile>,
    /// The QNN and FastRPC libraries on the CPU's search path, in its order.
    pub cpu_libraries: Vec<String>,
    /// Those libraries on the DSP's search path.
    pub dsp_libraries: Vec<String>,
    /// On Linux, the paths of the C and C++ libraries that Qualcomm's link to, as far as they are there.
    pub system_libraries: Vec<String>,
    /// The symbol versions that those define, such as `GLIBC_2.34`.
    pub symbol_versions: Vec<String>,
    /// The user's home folder.
    pub home: String,
    /// The absolute path of hexlift's folder, which need not exist yet.
    pub root: String,
    /// The free space there.
    pub free_bytes: Option<u64>,
    /// All of its memory.
    pub memory_bytes: Option<u64>,
}

/// A file in `/dev`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceFile {
    /// Its path.
    pub path: String,
    /// Whether this user may open it for reading, which is all that FastRPC does.
    pub accessible: bool,
}

impl Device {
    /// Looks at the device. `root` is the folder for hexlift's files, if it is not to be the usual one.
    pub fn probe(&self, root: Option<&str>) -> Result<DeviceInfo> {
        let system_libraries = SystemLibrary::ALL
            .map(|library| format!("{}={}", library.name, library.version_prefix.unwrap_or_default()))
            .join(" ");
        let settings = assignments(&[
            ("system_libraries", &system_libraries),
            ("root", root.unwrap_or_default()),
            ("android_cpu", ANDROID_CPU),
            ("linux_cpu", LINUX_CPU),
            ("android_dsp", Os::Android.dsp_folders()),
            ("linux_dsp", Os::Linux.dsp_folders()),
        ]);
        let output = self.output_of("look at the system", &(settings + include_str!("probe.sh")))?;
        Ok(DeviceInfo::parse(&String::from_utf8_lossy(&output)))
    }
}

impl DeviceInfo {
    fn parse(text: &str) -> Self {
        let all = |key: &'static str| {
            text.lines()
                .filter_map(move |line| Some(line.strip_prefix(key)?.strip_prefix('=')?.trim().to_owned()))
        };
        let one = |key| all(key).next();
        let kilobytes = |key| one(key)?.parse::<u64>().ok()?.checked_mul(1024);
        let device_files = |key, accessible| all(key).map(move |path| DeviceFile { path, accessible });
        let soc_id = one("soc_id").and_then(|id| id.parse().ok());
        let soc_name = one("soc_name").filter(|name| !name.is_empty());
        Self {
            // QNN itself goes by the number. The name of a board's family, which covers unlike chips, is never used.
            soc: soc_id
                .and_then(Soc::from_soc_id)
                .or_else(|| Soc::find(soc_name.as_ref()?).ok()),
            soc_id,
            soc_name,
            os: if one("android").is_some() {
                Os::Android
            } else {
                Os::Linux
            },
            release: one("android").or_else(|| one("linux")).unwrap_or_default(),
            machine: one("machine").unwrap_or_default(),
            device_files: device_files("open_node", true)
                .chain(device_files("closed_node", false))
                .collect(),
            cpu_libraries: all("cpu_library").collect(),
            dsp_libraries: all("dsp_library").collect(),
            system_libraries: all("system_library").collect(),
            symbol_versions: all("symbol_version").collect(),
            home: one("home").unwrap_or_default(),
            root: one("root").unwrap_or_default().trim_end_matches('/').to_owned(),
            free_bytes: kilobytes("free_kb"),
            memory_bytes: kilobytes("memory_kb"),
        }
    }

    /// Whether it is a computer that has Qualcomm's emulator in place of an NPU.
    pub fn is_emulator(&self) -> bool {
        self.machine == "x86_64"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_number_outranks_the_name() {
        let part = |text| DeviceInfo::parse(text).soc.map(|soc| soc.part.as_str());
        assert_eq!(part("soc_id=614\r\nsoc_name=SM8650\r\n"), Some("SM8635"));
        assert_eq!(part("soc_id=\nsoc_name=SM8750P\n"), Some("SM8750"));
        assert_eq!(part("soc_id=9999\nsoc_name=pineapple\n"), None);
    }
}
