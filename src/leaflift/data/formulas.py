"""CSV formula injection: export prefixes such text with an apostrophe, and loading removes it."""

import re

from sqlglot import exp

from leaflift.compiler.fragments import bind_sql

# Text with leading apostrophes of its own gets one more, so that unescaping is the exact inverse.
_FORMULA = "[' \t\r\n]*[-=+@]"
# A negative number, or a sign and digits alone as in a phone number, computes nothing.
_SIGNED_NUMBER = r"[-+][0-9]+|-(0|[1-9][0-9]{0,14})\.[0-9]+"


def escape_formula(text: exp.Expr) -> exp.Expr:
    fragment = """case when regexp_matches($text, $formula)
        then case when regexp_full_match($text, $number) then $text else concat('''', $text) end
        else $text end"""
    return bind_sql(fragment, text=text, formula=f"^{_FORMULA}", number=_SIGNED_NUMBER)


def unescape_formula(text: exp.Expr) -> exp.Expr:
    fragment = r"""case when starts_with($text, '''')
        then regexp_replace($text, $escaped, '\1') else $text end"""
    return bind_sql(fragment, text=text, escaped=f"^'({_FORMULA})")


def escape_formula_text(text: str) -> str:
    return f"'{text}" if re.match(_FORMULA, text) else text


def unescape_formula_text(text: str) -> str:
    return text[1:] if re.match(f"'{_FORMULA}", text) else text
