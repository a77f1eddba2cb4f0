"""Says what the values of JSON Schema's `format` mean, beyond those that llguidance knows."""

BUILT_IN = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# Every string of a value's format is also one of its key's format.
NARROWER = {
    "iri": "uri",
    "url": "uri",
    "multi-host-uri": "uri",
    "idn-email": "email",
    "idn-hostname": "hostname",
}

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = f"(({_GROUP}:){{7}}{_GROUP}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?)"
_IPV4_PREFIX, _IPV6_PREFIX = f"{_IPV4}/(3[0-2]|[12]?[0-9])", f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURFOLD = "(0[48]|[2468][048]|[13579][26])"
DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_FOURFOLD}|{_FOURFOLD}00)-02-29)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])"
_POINTER = "(/([^~/]|~[01])*)*"
_SEGMENT = f"([A-Za-z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_REFERENCE = (
    f"([a-z][a-z0-9+.-]*://[A-Za-z0-9.-]+(:[0-9]+)?(/{_SEGMENT}*)*|/?({_SEGMENT}+(/{_SEGMENT}*)*)?)"
    rf"(\?({_SEGMENT}|[/?:])*)?(#({_SEGMENT}|[/?:])*)?"
)
_ESCAPE = r"\\[dDsSwW.*+?()\[\]{}|^$/\\]"
_CLASS = rf"\[\^?(a-z|A-Z|0-9|[A-Za-z0-9_.+%@ ]|{_ESCAPE})+-?\]"
_REPEAT = r"([*+?]|\{[0-9],?\}|\{[01],[1-9][0-9]?\})?"
_TERM = rf"([^\\\[\](){{}}*+?|^$]|{_ESCAPE}|{_CLASS}){_REPEAT}"


def _uuid(version: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


# Each pattern matches only strings of its format, and all the usual ones. Any other format is not enforced.
PATTERNS = {
    "uuid": _uuid("[1-8]"),
    **{f"uuid{version}": _uuid(str(version)) for version in range(1, 9)},
    "date": DATE,
    "date-time": f"{DATE}T{_TIME}",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(["ipv4network", "ipv4interface"], _IPV4_PREFIX),
    **dict.fromkeys(["ipv6network", "ipv6interface"], _IPV6_PREFIX),
    **dict.fromkeys(["ipvanynetwork", "ipvanyinterface"], f"{_IPV4_PREFIX}|{_IPV6_PREFIX}"),
    **dict.fromkeys(["base64", "byte"], "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"),
    "base64url": "([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}(==)?|[A-Za-z0-9_-]{3}=?)?",
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
    **dict.fromkeys(["uri-reference", "iri-reference"], _REFERENCE),
    "uri-template": r"([A-Za-z0-9._~!$&()*+,;=@/?:#-]|\{[+#./;?&]?[A-Za-z0-9_]+(,[A-Za-z0-9_]+)*\})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "regex": rf"\^?({_TERM}|\||\((\?:)?({_TERM}|\|)+\){_REPEAT})*\$?",
}

_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,40}[A-Za-z0-9])?"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
# llguidance applies its own formats only within JSON's quotes. These stand for them elsewhere.
UNQUOTED = {name: PATTERNS[name] for name in BUILT_IN if name in PATTERNS} | {
    "time": _TIME,
    "duration": f"P({_DAYS}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,4}}",
    "uri": (
        rf"[a-z][a-z0-9+.-]*:(//[A-Za-z0-9.-]*(:[0-9]+)?(/{_SEGMENT}*)*|{_SEGMENT}({_SEGMENT}|[/:])*)"
        rf"(\?({_SEGMENT}|[/?:])*)?(#({_SEGMENT}|[/?:])*)?"
    ),
}
