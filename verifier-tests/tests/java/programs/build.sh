#!/bin/bash
# build.sh: builds the programs of the Java tests into the current directory.
set -euo pipefail
javac --release 17 -Xlint:all -Werror -d . "$(dirname "$0")"/*.java
