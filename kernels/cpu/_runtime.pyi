OPERATIONS: dict[str, tuple[int, int]]  # The opcode, and the bytes of the record.
PAGE_TOKENS: int
MAX_HEAD_SIZE: int
MAX_FIT_COLUMNS: int

def start(threads: int, model: int, /) -> object: ...
def instruction_sets() -> tuple[str, ...]: ...
def run(
    runtime: object, instruction_set: int, program: bytes, chunks: bytes, page_tables: bytes, seconds: int, /
) -> None: ...
