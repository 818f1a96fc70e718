"""Functions on text. Positions count from 1."""

import re

import polars as pl

from airflow_redcap_etl.formats.radar.evaluator.casts import JAVA_BLANKS, to_json
from airflow_redcap_etl.formats.radar.evaluator.signatures import Function
from airflow_redcap_etl.formats.radar.evaluator.types import QueryError, computed, only_where

MAX_PADDING = 10_000


def _length(text: pl.Series) -> pl.Series:
    return text.str.len_chars().cast(pl.Int32)


def _substring(text: pl.Series, position: pl.Series, length: pl.Series | None = None) -> pl.Expr:
    start = pl.when(position < 0).then(_length(text) + position).otherwise(position - 1).clip(0)
    length = _length(text) if length is None else length.clip(0)
    return pl.when(length.is_not_null()).then(pl.lit(text).str.slice(start, length))


def _like(text: pl.Series, pattern: str, escape: str = "") -> pl.Series:
    wildcards = {"%": ".*", "_": "."}
    pieces = re.findall(f"{re.escape(escape)}.|." if escape else ".", pattern, re.DOTALL)
    regex = "".join(wildcards.get(piece) or pl.escape_regex(piece[-1]) for piece in pieces)
    return text.str.contains(f"(?s)^{regex}$")


def _instr(text: pl.Series, part: str) -> pl.Series:
    before = text.str.splitn(part, 2).struct[0]
    return only_where(text.str.contains(part, literal=True), _length(before) + 1).fill_null(0)


def _concat_ws(separator: str, *parts: pl.Series) -> pl.Expr:
    return pl.concat_str(map(pl.lit, parts), separator=separator, ignore_nulls=True)


def _padding(text: pl.Series, length: int, filler: str) -> pl.Expr:
    if not filler or not 0 <= length <= MAX_PADDING:
        raise QueryError(f"Padding needs some text, and a length from 0 to {MAX_PADDING}.")
    return pl.lit(filler * length).str.head((length - _length(text)).clip(0))


def _lpad(text: pl.Series, length: int, filler: str) -> pl.Expr:
    return pl.concat_str(_padding(text, length, filler), text.str.head(length))


def _rpad(text: pl.Series, length: int, filler: str) -> pl.Expr:
    return pl.concat_str(text.str.head(length), _padding(text, length, filler))


def _initcap(text: pl.Series) -> pl.Series:
    word = pl.element().str
    capital = word.head(1).str.to_uppercase() + word.slice(1).str.to_lowercase()
    return text.str.extract_all(r"\S+|\s+").list.eval(capital).list.join("")


def _regexp_replace(text: pl.Series, pattern: str, replacement: str) -> pl.Series:
    def respell(found: re.Match[str]) -> str:  # Java writes $1 for a group, and \$ for a dollar
        return f"${{{found[1]}}}" if found[1] else found[2].replace("$", "$$")

    spelled = re.sub(r"\$([0-9])|\\(.)", respell, replacement)
    return text.str.replace_all(f"(?:{pattern})", spelled)


def _regexp_extract_all(pattern: str, text: pl.Series, group: int = 0) -> pl.Series:
    return text.str.extract_all(pattern).list.eval(pl.element().str.extract(pattern, group))


def _split(text: pl.Series, delimiter: pl.Series) -> pl.Series:
    return computed(pl.lit(text).str.split(pl.lit(delimiter)))


TEXT_FUNCTIONS = {
    "LIKE": Function("text text! text!?", _like),
    "UCASE": Function("text", lambda text: text.str.to_uppercase()),
    "LCASE": Function("text", lambda text: text.str.to_lowercase()),
    "INITCAP": Function("text", _initcap),
    "TRIM": Function("text", lambda text: text.str.strip_chars(JAVA_BLANKS)),
    "LEN": Function("text", _length),
    "SUBSTRING": Function("text integer integer?", _substring),
    "INSTR": Function("text text!", _instr),
    "CONCAT": Function("text text*", lambda *parts: _concat_ws("", *parts)),
    "CONCAT_WS": Function("text! text text*", _concat_ws),
    "LPAD": Function("text integer! text!", _lpad),
    "RPAD": Function("text integer! text!", _rpad),
    "REPLACE": Function(
        "text text! text", lambda text, old, new: text.str.replace_all(old, new, literal=True)
    ),
    "SPLIT": Function("text text", _split),
    "REGEXP_REPLACE": Function("text text! text!", _regexp_replace),
    "REGEXP_EXTRACT": Function(
        "text! text integer!?", lambda pattern, text, group=0: text.str.extract(pattern, group)
    ),
    "REGEXP_EXTRACT_ALL": Function("text! text integer!?", _regexp_extract_all),
    "REGEXP_SPLIT_TO_ARRAY": Function(
        "text text!", lambda text, pattern: text.str.split(pattern, literal=False)
    ),
    "EXTRACTJSONFIELD": Function("text text!", lambda text, path: text.str.json_path_match(path)),
    "TO_JSON_STRING": Function("any", to_json),
}
