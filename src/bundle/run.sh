#!/bin/sh
# Runs a command with this folder's libraries ahead of the device's own. The programs in bin/ need no path.
here=$(cd "$(dirname "$0")" && pwd) || exit
export PATH="$here/bin:$PATH"
export LD_LIBRARY_PATH="$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
# The DSP's path is split at semicolons, and the second variable overrides the first.
export ADSP_LIBRARY_PATH="$here/lib;@DSP_FOLDERS@"
export DSP_LIBRARY_PATH="$ADSP_LIBRARY_PATH"
exec "$@"
