# shellcheck shell=sh
# Writes a long script for ShellCheck to read.
echo '#!/bin/sh' >long.sh
for n in $(seq 300); do
    cat >>long.sh <<END
count_$n() {
    for file in "\$1"/*.$n; do
        case \$file in *.tmp) continue ;; esac
        [ -s "\$file" ] && total=\$((total + \$(grep -c "$n" "\$file" | cut -d: -f2)))
    done
}
END
done
