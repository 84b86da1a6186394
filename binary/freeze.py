"""``freeze.py OUTPUT STDLIB PATH...``: tfinit and all that it imports, as C for the launcher.

Run it with the Python that the launcher is linked to, since bytecode differs between versions.
"""

import marshal
import modulefinder
import sys
from pathlib import Path
from typing import Any

# These are loaded by name, which no import statement shows.
UNSEEN = ["_strptime", *(f"encodings.{name}" for name in ("aliases", "utf_8", "utf_8_sig"))]
UNSEEN += [f"encodings.{name}" for name in ("ascii", "latin_1", "idna", "punycode")]
UNSEEN += [f"encodings.{name}" for name in ("utf_16", "utf_16_le", "utf_16_be", "unicode_escape")]
UNSEEN += [f"encodings.{name}" for name in ("utf_32", "utf_32_le", "utf_32_be", "cp437", "cp1252")]
# These are imported only by code that tfinit never runs.
UNUSED = """
    psutil rich colorama better_exceptions twisted greenlet structlog.twisted
    brotli brotlicffi h2 win_inet_pton OpenSSL cryptography backports compression js pyodide
    doctest pdb pydoc unittest test tkinter webbrowser xml multiprocessing tarfile ftplib smtplib
    argparse optparse statistics decimal fractions tracemalloc pkgutil py_compile site __main__
"""


def main(target: str, stdlib: str, *others: str) -> None:
    finder = modulefinder.ModuleFinder([stdlib, *others], excludes=UNUSED.split())
    source = Path(others[0])
    ours = [path.relative_to(source).with_suffix("") for path in source.glob("tfinit/**/*.py")]
    for name in sorted(".".join(path.parts).removesuffix(".__init__") for path in ours) + UNSEEN:
        finder.import_hook(name)

    # The kernel maps a file in large pieces, so what every launch needs is kept together.
    sys.path[:0] = others
    __import__("tfinit.cli", fromlist=["main", "quick", "launch"])
    blob, rows = bytearray(), []
    for name in sorted(finder.modules, key=lambda name: (name not in sys.modules, name)):
        module: Any = finder.modules[name]
        if (module.__file__ or "").endswith(".py"):
            # click's help is in our docstrings.
            level = 2 if module.__file__.startswith(stdlib) else 0
            text = Path(module.__file__).read_bytes()
            code = marshal.dumps(compile(text, f"<frozen {name}>", "exec", optimize=level))
            is_package = int(bool(module.__path__))
            rows.append(f'{{"{name}", code + {len(blob)}, {len(code)}, {is_package}}},\n')
            blob += code
    Path(target).with_name("frozen.bin").write_bytes(blob)
    Path(target).write_text(
        "#include <Python.h>\n"
        '__asm__(".pushsection .rodata; code: .incbin \\"frozen.bin\\"; .popsection");\n'
        'extern const unsigned char code[] __attribute__((visibility("hidden")));\n'
        f"const struct _frozen tfinit_modules[] = {{\n{''.join(rows)}{{0}}}};\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
