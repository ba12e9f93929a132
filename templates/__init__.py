"""All generated text: device code in lib/ and a folder per op family, host code in host/."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent
