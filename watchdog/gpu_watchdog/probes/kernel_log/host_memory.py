"""The kernel's messages on uncorrected errors in the host's memory: machine checks, EDAC, APEI and retired pages.

One error shows in several of these, and which depends on the processor and the firmware. EDAC's line is preferred,
since it names the module.
"""

from gpu_watchdog.probes.kernel_log.records import Form, Record, pattern, shown

_EDAC = pattern(r"EDAC MC\d{1,4}: [1-9]\d{0,8} UE (?:.{0,200}? )??on (?P<module>.{1,200}?) \(")
_EDAC_PAGE = pattern(r" page:(0x[1-9a-f][0-9a-f]*) ")
_OTHERS = pattern(
    r"(?:mce: )?(?:Uncorrected hardware memory error in user-access|Kernel accessed poison in user space) at "
    # AMD's decoder. For PCC, see below.
    r"|\[Hardware Error\]: CPU:\d{1,5} \S{1,20} MC\d{1,3}_STATUS\[(?![^\]]*\|PCC\|)[^\]]{1,80}\|UECC[|\]]"
)
_PAGE = pattern(
    r"Memory failure: 0x[0-9a-f]{1,16}: "
    r"(?:(?P<known>already hardware|recovery action for already) poisoned|recovery action for )"
)
KNOWN_PAGE = "known_page"
"""A level: the error that was just logged is on a page that the kernel had retired before."""
_MACHINE_CHECK = pattern(
    r"(?:mce: )?\[Hardware Error\]: CPU \d{1,5}: Machine Check(?P<now> Exception)?: [0-9a-f]{1,16} Bank \d{1,3}: "
    r"(?P<status>[0-9a-f]{16})"
)
_UNCORRECTED, _CONTEXT_CORRUPT = 1 << 61, 1 << 57
_POISON_CODES = (0x134, 0x150, 0x17A)
"""Bad data was loaded, fetched as code, or written back from the cache."""
# The records of the previous boot (BERT) have the same lines, without the number in braces.
_APEI = pattern(r"\{\d{1,10}\}\[Hardware Error\]: +(?:Error \d{1,5}, type: (?P<severity>\w+)|section_type: memory e)")


class HostMemory:
    """Reads a log in order: APEI gives a section's severity some lines before it says what the section is about."""

    def __init__(self) -> None:
        self._severity: str | None = None

    def record_of(self, message: str, level: str) -> Record | None:
        form: Form = "detail"
        if found := _APEI.match(message):
            before, self._severity = self._severity, found["severity"]
            is_error = not self._severity and before in ("recoverable", "fatal")
        elif found := _MACHINE_CHECK.match(message):
            is_error = _is_memory_error(int(found["status"], 16), bool(found["now"]))
        elif found := _PAGE.match(message):
            is_error, form, level = True, "echo", KNOWN_PAGE if found["known"] else level
        elif _EDAC.match(message):
            is_error, form = True, "line"
        else:
            is_error = bool(_OTHERS.match(message))
        return Record("host_memory", level=level, form=form, text=shown(message)) if is_error else None


def is_other_page(text: str, known: str) -> bool:
    """Whether EDAC's line names another page than the line about a known one."""
    page = _EDAC_PAGE.search(text)
    return bool(page and f": {page[1]}: " not in known)


def module_in(text: str) -> str | None:
    found = _EDAC.match(text)
    return found["module"] if found and found["module"] not in ("any memory", "unknown memory") else None


def _is_memory_error(status: int, is_exception: bool) -> bool:
    """No kernel survives a corrupt context (PCC). So one that was found by polling is left from the previous boot."""
    code = status & 0xEFFF
    in_memory = code >> 7 == 1 or code in _POISON_CODES
    return bool(in_memory and status & _UNCORRECTED and (is_exception or not status & _CONTEXT_CORRUPT))
