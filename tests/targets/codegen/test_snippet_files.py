"""The notation of snippet files."""

from targets.codegen import Snippets


def functions(folder, text, source):
    (folder / "snippets.h").write_text(text)
    return Snippets((folder / "snippets.h",), {"f32": "float", "i32": "int", "u32": "uint"}, "").used_by(
        source
    )


def test_headers_that_share_a_text_each_give_it_their_own_values(tmp_path):
    text = "//: same float op===\n//: below i32 op=<\nint ${NAME}_$t($T a) { return a $op 0; }\n"
    assert functions(tmp_path, text, "same_f32 below_i32 below_f32") == [
        "int same_f32(float a) { return a == 0; }",
        "int below_i32(int a) { return a < 0; }",
    ]


def test_a_polynomial_lists_its_constant_term_first(tmp_path):
    (function,) = functions(tmp_path, "//: curve f32\n$POLYNOMIAL(1 2\n  3)\n", "curve_f32")
    assert " ".join(function.split()) == (
        "float curve_f32(float x) { float p = mad_f32(x, 3, 2); p = mad_f32(p, x, 1); return p; }"
    )
