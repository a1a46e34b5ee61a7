"""Writes a video, a picture and a text for the codecs and for grep."""

import random

WIDTH, HEIGHT, FRAMES = 640, 360, 60

random.seed(1)
noise = random.randbytes(4 * WIDTH * HEIGHT)
texture = bytes((i // 3 % 97 + i // (5 * WIDTH) + byte % 24) % 256 for i, byte in enumerate(noise))
with open("video.y4m", "wb") as video:
    video.write(f"YUV4MPEG2 W{WIDTH} H{HEIGHT} F30:1 Ip A1:1 C420jpeg\n".encode())
    for frame in range(FRAMES):
        start = frame * (WIDTH + 3)
        video.write(b"FRAME\n" + texture[start:][:WIDTH * HEIGHT * 3 // 2])
with open("picture.ppm", "wb") as picture:
    picture.write(f"P6 {4 * WIDTH} {4 * HEIGHT} 255\n".encode() + texture * 12)
words = ["".join(random.choices("abcdefgh", k=random.randint(2, 9))) for _ in range(5000)]
with open("words.txt", "w", encoding="ascii") as text:
    text.writelines(" ".join(random.choices(words, k=30)) + "\n" for _ in range(40_000))
