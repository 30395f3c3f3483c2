//! Files on a device.

use hexlift_diag::Result;

use crate::{Device, device::IDLE_TIMEOUT, quote};

impl Device {
    /// The SHA-256 of each file, in hexadecimal, if it exists. Sizes and times do not show every change.
    pub fn hashes(&self, paths: &[String]) -> Result<Vec<Option<String>>> {
        /// adb takes commands of up to 64 kB.
        const PATHS_PER_COMMAND: usize = 50;
        let mut hashes = Vec::new();
        for batch in paths.chunks(PATHS_PER_COMMAND) {
            let words: Vec<_> = batch.iter().map(|path| quote(path)).collect();
            let script = format!(
                r#"for f in {}; do [ -f "$f" ] && sha256sum < "$f" || echo; done"#,
                words.join(" ")
            );
            let output = self.output_of("hash files", &script)?;
            hashes.extend(
                String::from_utf8_lossy(&output)
                    .lines()
                    .map(|line| line.get(..64).map(str::to_owned)),
            );
        }
        Ok(hashes)
    }

    /// Writes a file at an absolute path, whole or not at all. `progress` gets the bytes sent so far.
    pub fn push(&self, path: &str, bytes: &[u8], sha256: &str, executable: bool, progress: &dyn Fn(u64)) -> Result<()> {
        // An interrupted transfer looks like the end of the input, so only the hash shows that the file is whole.
        let script = format!(
            r#"f={}; part="$f.part.$$"; trap 'rm -f "$part"' EXIT; trap exit HUP PIPE TERM
mkdir -p "${{f%/*}}/" && rm -f "$f".part.* && cat > "$part" || exit 1
case $(sha256sum < "$part") in {sha256}*) ;; *) echo "it arrived changed" >&2; exit 1 ;; esac
chmod {} "$part" && mv -f "$part" "$f""#,
            quote(path),
            if executable { "755" } else { "644" },
        );
        self.succeeded(
            &format!("write `{path}`"),
            self.execute(&script, bytes, IDLE_TIMEOUT, progress)?,
        )
        .map(drop)
    }

    /// The contents of a file.
    pub fn pull(&self, path: &str) -> Result<Vec<u8>> {
        self.output_of(&format!("read `{path}`"), &format!("cat < {}", quote(path)))
    }

    /// The paths of Qualcomm's libraries in a folder and below it.
    pub fn libraries_in(&self, folder: &str) -> Result<Vec<String>> {
        let find = r#"find "$(pwd)/" -maxdepth 4 \( -name 'libQnn*.so' -o -name libGenie.so \) | sort"#;
        let output = self.output_of(
            &format!("list `{folder}`"),
            &format!("cd -- {} && {find}", quote(folder)),
        )?;
        Ok(String::from_utf8_lossy(&output).lines().map(str::to_owned).collect())
    }
}
