#!/usr/bin/env python3
"""Rebuilds the files in this folder with Pillow: one picture, saved in many ways."""

import io
import json
import random
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

from PIL import Image

HERE = Path(__file__).resolve().parent
KINDS = HERE / "kinds"
COLOURS = [(220, 30, 30), (30, 200, 60), (40, 60, 220), (240, 220, 40)]
GREYS = [20, 90, 160, 230]
expected = {}


def quadrants(mode, values):
    image = Image.new(mode, (48, 32))
    for index, value in enumerate(values):
        left, top = index % 2 * 24, index // 2 * 16
        image.paste(Image.new(mode, (24, 16), value), (left, top))
    return image


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def add(name, contents, outcome):
    (KINDS / name).parent.mkdir(parents=True, exist_ok=True)
    (KINDS / name).write_bytes(contents)
    expected[name] = outcome if isinstance(outcome, str) else {"quadrants": outcome}


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def add_colour_models():
    colour, grey = quadrants("RGB", COLOURS), [(value,) * 3 for value in GREYS]
    packed = {"compression": "tiff_adobe_deflate"}
    for name, image, kind, options in [
        ("plain.png", colour, "PNG", {}),
        ("palette.png", colour.quantize(4), "PNG", {}),
        ("palette.tif", colour.quantize(4), "TIFF", packed),
        ("palette.gif", colour.quantize(4), "GIF", {}),
        ("paint.bmp", colour.quantize(4), "BMP", {}),
        ("cmyk.jpg", colour.convert("CMYK"), "JPEG", {}),
        ("cmyk.tif", colour.convert("CMYK"), "TIFF", packed),
        ("lzw.tiff", colour, "TIFF", {"compression": "tiff_lzw"}),
        ("ycbcr.tif", colour.convert("YCbCr"), "TIFF", packed),
        ("big.tif", colour, "TIFF", {"big_tiff": True}),
        ("progressive.jpeg", colour, "JPEG", {"progressive": True}),
        ("IMG_0001.JPG", colour, "JPEG", {}),
        ("web.webp", colour, "WEBP", {"quality": 95}),
        ("plain.ppm", colour, "PPM", {}),
        ("png-inside.jpg", colour, "PNG", {}),
        ("no-extension", colour, "JPEG", {}),
        ("download.php", colour, "PNG", {}),
        ("sub folder/été 花 (1).png", colour, "PNG", {}),
    ]:
        add(name, encoded(image, kind, **options), COLOURS)
    for name, mode, scale, kind in [
        ("grey.jpg", "L", 1, "JPEG"),
        ("grey-16-bit.png", "I;16", 257, "PNG"),
        ("grey-16-bit.tif", "I;16", 257, "TIFF"),
        ("grey-32-bit.tif", "I", 257, "TIFF"),
        ("grey-float.tif", "F", 1 / 255, "TIFF"),
    ]:
        image = quadrants(mode, [value * scale for value in GREYS])
        add(name, encoded(image, kind, **packed), grey)
    black_and_white = [(0,) * 3, (255,) * 3, (255,) * 3, (0,) * 3]
    for kind in ["PNG", "TIFF"]:
        image = quadrants("1", [0, 255, 255, 0])
        add(f"one-bit.{kind.lower()}", encoded(image, kind), black_and_white)
        image = quadrants("LA", [(20, 255), (90, 255), (0, 128), (0, 0)])
        over_white = grey[:2] + [(127,) * 3, (255,) * 3]
        add(f"grey-alpha.{kind.lower()}", encoded(image, kind, **packed), over_white)
    clear = quadrants("RGBA", [(*value, 255) for value in COLOURS[:3]] + [(0,) * 4])
    for kind in ["PNG", "WEBP", "GIF"]:
        contents = encoded(clear, kind, lossless=True)
        add(f"clear.{kind.lower()}", contents, COLOURS[:3] + [(255,) * 3])


def add_orientations():
    # What undoes each orientation.
    turns = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}
    for orientation, turn in turns.items():
        stored = quadrants("RGB", COLOURS).transpose(Image.Transpose(turn))
        for kind in ["JPEG", "PNG", "WEBP", "TIFF"] if orientation == 6 else ["JPEG"]:
            contents = encoded(stored, kind, exif=exif(orientation), quality=95)
            add(f"turned-{orientation}.{kind.lower()}", contents, COLOURS)


def add_faults():
    jpeg, png = (encoded(quadrants("RGB", COLOURS), kind) for kind in ["JPEG", "PNG"])
    header = b"IHDR" + struct.pack(">II", 100_000, 100_000) + png[24:29]
    vast = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    add("cut-short.jpg", jpeg[:-40], "skip")
    add("cut-short.png", png[:-40], "skip")
    add("empty.png", b"", "skip")
    add("error-page.jpg", b"<html>Not found</html>", "skip")
    add("vast.png", vast, "skip")
    add("phone.heic", b"\0\0\0\x18ftypheic\0\0\0\0", "skip")
    add("._plain.png", b"\0\5\26\7", "ignore")
    add(".thumbnails/plain.png", png, "ignore")
    add("Thumbs.db", b"\xd0\xcf\x11\xe0", "ignore")
    add("notes.txt", b"BMW photos", "ignore")


def pack(name, files):
    with zipfile.ZipFile(HERE / name, "w") as archive:
        for index, file in enumerate(files):
            member = zipfile.ZipInfo(str(file.relative_to(HERE)))
            method = zipfile.ZIP_DEFLATED if index % 4 else zipfile.ZIP_STORED
            archive.writestr(member, file.read_bytes(), method)


def resize():
    folder = HERE / "resized"
    (folder / "original").mkdir(parents=True, exist_ok=True)
    noise = Image.frombytes("RGB", (40, 40), random.Random(1).randbytes(4800))
    noise.save(folder / "original" / "noise.png")
    for name, size, method in [
        ("bicubic", (17, 13), Image.Resampling.BICUBIC),
        ("enlarged", (90, 70), Image.Resampling.BICUBIC),
        ("bilinear", (17, 13), Image.Resampling.BILINEAR),
        ("lanczos", (16, 16), Image.Resampling.LANCZOS),
    ]:
        noise.resize(size, method).save(folder / f"{name}.png")


shutil.rmtree(KINDS, ignore_errors=True)
add_colour_models()
add_orientations()
add_faults()
lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items()]
(HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
pack("kinds.zip", [KINDS / name for name in expected])
pack("small.zip", [KINDS / "plain.png", KINDS / "palette.png"])
resize()
