# shellcheck shell=sh
# Writes a long AV1 video. Encoding is slow, so it repeats the frames of a short one.
set -e
[ -e words.txt ] || /usr/bin/python3 media.py
rav1e -q -y -s 10 -l 6 -o short.ivf video.y4m
head -c 32 short.ivf >long.ivf
for _ in $(seq 60); do tail -c +33 short.ivf >>long.ivf; done
