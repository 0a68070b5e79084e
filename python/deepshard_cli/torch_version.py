"""Compares the installed PyTorch with the one that deepshard was compiled against."""

from pathlib import Path

PACKAGE = Path(__file__).parent.with_name("deepshard")


def describe_mismatch(installed: str) -> str | None:
    """PyTorch's C++ interface changes with every version, and differs between CPU and GPU builds."""
    record = PACKAGE / "torch_version.txt"
    if not record.exists():
        return f"{PACKAGE} is deepshard's source, which has not been compiled; install it with pip"
    built = record.read_text().strip()
    if installed == built:
        return None
    return (
        f"this deepshard was compiled against torch {built}, but torch {installed} is installed; install "
        f"torch=={built}, or compile deepshard again with `pip install --force-reinstall --no-deps "
        "--no-cache-dir SOURCE`, where SOURCE is its folder or git URL"
    )
