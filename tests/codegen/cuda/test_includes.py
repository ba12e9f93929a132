import pytest

from opspec import CompileError
from tests.samples.user_op import X, declared_in, template

STRINGIFY = "#define TEXT(x) #x\n"


@pytest.mark.parametrize(
    "include",
    [
        "#include <{folder}/k.h>",
        '#include "{folder}/k.h"',
        '#define HEADER "k.h"\n#include HEADER // a comment',
        "#define HEADER <{folder}/k.h>\n#include HEADER",
        f"{STRINGIFY}#include TEXT(sub/outer.h)",
        '#if __has_include("k.h")\n#include /* which */ "k.h"\n#endif',
    ],
)
def test_an_edited_header_is_compiled_however_it_is_included(tmp_path, include):
    files = {"k.cu.j2": template("K * x[i]", include.format(folder=tmp_path))}
    files["sub/outer.h"] = '#define INNER "../k.h"\n#include INNER\n'
    for factor in (2, 3):
        assert (declared_in(tmp_path, files | {"k.h": f"constexpr int K = {factor};"})(X) == factor * X).all()


def test_pragma_once_holds_whatever_path_leads_to_a_header(tmp_path):
    files = {"k.h": "#pragma once\nconstexpr int K = 2;\n", "sub/a.h": '#include "../k.h"\n'}
    (tmp_path / "link.h").symlink_to(tmp_path / "k.h")
    before = f'#include "k.h"\n#include "sub/a.h"\n#include "./link.h"\n#include <{tmp_path}/k.h>'
    assert (declared_in(tmp_path, files | {"k.cu.j2": template("K * x[i]", before)})(X) == 2 * X).all()


def test_a_header_finds_its_own_neighbour_first_even_one_that_is_added_later(tmp_path):
    files = {f"{folder}/top.h": f'namespace {folder} {{\n#include "part.h"\n}}\n' for folder in "ab"}
    files |= {"a/part.h": "constexpr int K = 1;", "part.h": "constexpr int K = 2;"}
    files["k.cu.j2"] = template("(10 * a::K + b::K) * x[i]", '#include "a/top.h"\n#include "b/top.h"')
    assert (declared_in(tmp_path, files)(X) == 12 * X).all()
    assert (declared_in(tmp_path, {"b/part.h": "constexpr int K = 3;"})(X) == 13 * X).all()


def test_one_macro_include_for_two_files_is_refused(tmp_path):
    files = {f"{folder}/top.h": "#include PART\n" for folder in "ab"} | {"a/part.h": "\n", "b/part.h": "\n"}
    before = '#define PART "part.h"\n#include "a/top.h"\n#include "b/top.h"'
    with pytest.raises(CompileError, match=r'"part\.h" stands for both'):
        declared_in(tmp_path, files | {"k.cu.j2": template(before=before)})(X)
