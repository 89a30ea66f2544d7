"""A wheel with one module."""

import zipfile


def write_wheel(place, name, version=1):
    """`place` is the file, or its folder."""
    file, info = (
        place / f"{name}-{version}-py3-none-any.whl" if place.is_dir() else place,
        f"{name}-{version}.dist-info",
    )
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr(f"{name}.py", "VALUE = 5")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file
