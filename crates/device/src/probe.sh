# Prints what hexlift needs to know of a device, as lines of KEY=VALUE. It changes nothing.
# The caller sets root (which may be empty), android_cpu, linux_cpu, android_dsp, linux_dsp, and
# system_libraries, which has a word NAME=VERSION_PREFIX for each.
property() { getprop "$1" 2>/dev/null || /system/bin/getprop "$1" 2>/dev/null; }

echo "soc_id=$(cat /sys/devices/soc0/soc_id 2>/dev/null)"
echo "home=$HOME"
echo "machine=$(uname -m)"
if command -v getprop >/dev/null || [ -e /system/bin/getprop ]; then
    echo "android=$(property ro.build.version.release)"
    echo "soc_name=$(property ro.soc.model)"
    cpu=$android_cpu dsp=$android_dsp
else
    echo "linux=$([ -r /etc/os-release ] && . /etc/os-release && echo "$PRETTY_NAME")"
    echo "soc_name=$(cat /sys/devices/soc0/machine 2>/dev/null)"
    cpu=$linux_cpu dsp=$linux_dsp
fi

# FastRPC opens these read-only.
for node in /dev/fastrpc-cdsp* /dev/adsprpc-smd* /dev/dma_heap/system; do
    [ -e "$node" ] || continue
    if [ -r "$node" ]; then
        echo "open_node=$node"
    else
        echo "closed_node=$node"
    fi
done

IFS=:
for folder in $LD_LIBRARY_PATH $cpu; do
    for file in "$folder"/libQnn*.so "$folder"/libGenie.so "$folder"/libcdsprpc.so*; do
        [ -n "$folder" ] && [ -f "$file" ] && echo "cpu_library=$file"
    done
done
IFS=';'
for folder in ${DSP_LIBRARY_PATH:-$ADSP_LIBRARY_PATH} $dsp; do
    for file in "$folder"/cdsp/libQnn*.so "$folder"/libQnn*.so; do
        [ -n "$folder" ] && [ -f "$file" ] && echo "dsp_library=$file"
    done
done
unset IFS

# The first copy that the loader would find: on LD_LIBRARY_PATH, in its cache, or in the usual folders.
system_library() {
    IFS=:
    cached=$({ ldconfig -p || /sbin/ldconfig -p; } 2>/dev/null | sed -n "s|^[[:space:]]*$1 (.*AArch64.*) => \(.*\)/.*|\1|p" | tr '\n' :)
    for folder in $LD_LIBRARY_PATH $cached $linux_cpu /lib/aarch64-linux-gnu /lib64 /lib; do
        [ -n "$folder" ] && [ -f "$folder/$1" ] && echo "$folder/$1" && return
    done
}
[ "$cpu" = "$linux_cpu" ] && for entry in $system_libraries; do
    file=$(system_library "${entry%%=*}") prefix=${entry#*=}
    [ -n "$file" ] || continue
    echo "system_library=$file"
    [ -z "$prefix" ] || tr '\0' '\n' < "$file" | LC_ALL=C grep -a "^$prefix[0-9]*\$" | sed 's/^/symbol_version=/'
done

[ -n "$root" ] || if [ -d /data/local/tmp ]; then root=/data/local/tmp/hexlift; else root=hexlift; fi
case $root in /*) ;; *) root=$(pwd)/$root ;; esac
echo "root=$root"
while [ ! -d "$root/" ]; do root=${root%/*}; done
df -Pk "$root/" 2>/dev/null | tail -n 1 | { read -r _ _ _ free _ && echo "free_kb=$free"; }
sed -n 's/^MemTotal: *\([0-9]*\) kB$/memory_kb=\1/p' /proc/meminfo 2>/dev/null
exit 0
