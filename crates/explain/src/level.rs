//! Tells whether a line that has no signature reports an error, and whose.

use std::{ops::Range, sync::LazyLock};

use regex::bytes::Regex;

use crate::signature::compile;

/// Logcat's level, in the formats `threadtime`, `brief`, `time` and Android Studio's.
macro_rules! logcat {
    ($levels:literal) => {
        concat!(
            r"(?-i:\d \d+ ",
            $levels,
            r" |(?:^|\s)",
            $levels,
            r"/[^(:]*[(:]|\w\s\s+",
            $levels,
            r"\s\s|^",
            $levels,
            r" [a-zA-Z\[])"
        )
    };
}

static ERROR_LEVEL: LazyLock<Regex> = LazyLock::new(|| {
    compile(concat!(
        r"<[EF]>|\[\s*(?:\w+_)?(?:error|fatal|e)\s*\]|\[[EF]:|(?-i:\b(?:ERROR|FATAL)\b|(?:^|\s)[EF]\d* \d\d:)|",
        logcat!("[EFA]")
    ))
});
static MILD_LEVEL: LazyLock<Regex> = LazyLock::new(|| {
    compile(concat!(
        r"<[WIVD]>|\b(?:warn|warning|info|verbose|debug)\s*[\]:]|\[[WIVD][:\]]|(?-i:\b(?:WARNING|INFO|DEBUG)\b|(?:^|\s)[WID]\d* \d\d:)|",
        logcat!("[WIDV]")
    ))
});
static ERROR_WORDS: LazyLock<Regex> = LazyLock::new(|| {
    compile(concat!(
        r"(?:error|exception)\s*[:=]\s*[^0\s]|\berror 0x|\berror code|(?:^|[^0\s]\s*)\bfail(?:ed|ure|\sto)\b|",
        r"Traceback \(most recent|Segmentation fault|core dumped|\bAborted\b|Bus error|Illegal instruction|Fatal signal|",
        r"terminat\w+ (?:called|with|due)|panicked|\bcannot\b|\bcould not\b|\bunable to\b|not found|Permission denied"
    ))
});
static SYSTEM_LOG: LazyLock<Regex> = LazyLock::new(|| {
    compile(concat!(
        r"\w\[\d+\]: | kernel: |^\[\s*\d+\.\d+\] |",
        logcat!("[EFAWIDV]")
    ))
});
static FASTRPC: LazyLock<Regex> =
    LazyLock::new(|| compile(r"adsprpc|fastrpc_\w+\.c|apps_std|mod_table|listener_android"));
const NAMES: &str = r"qnn|qairt|snpe|\bhtp|executorch|onnxruntime|genie|litert|tflite|<[EWIV]>";
static OURS: LazyLock<Regex> = LazyLock::new(|| compile(NAMES));
static OURS_OR_CRASH: LazyLock<Regex> = LazyLock::new(|| compile(&format!("{NAMES}|Fatal signal|FATAL EXCEPTION")));

/// Whether QNN or a framework that uses it is named.
pub(crate) fn is_about_qnn(line: &[u8]) -> bool {
    OURS.is_match(line)
}

/// Whether a line is another program's in a system's log, or FastRPC's, which logs errors in runs that work.
pub(crate) fn is_others(line: &[u8]) -> bool {
    SYSTEM_LOG.is_match(line) && !OURS_OR_CRASH.is_match(line) || FASTRPC.is_match(line)
}

/// Where a line shows that it reports an error, if it does.
pub(crate) fn error_sign(line: &[u8]) -> Option<Range<usize>> {
    let by_words = || {
        if MILD_LEVEL.is_match(line) {
            None
        } else {
            ERROR_WORDS.find(line)
        }
    };
    Some(ERROR_LEVEL.find(line).or_else(by_words)?.range())
}
