"""From the PTX that Triton emits to C for `machine.h`. A thread is a function that stops at each sync."""

import itertools
import re

TYPE = re.compile(r"(?:[bsuf]\d+|bf16)(?:x2)?|pred")
SPECIAL = {"%tid.x": "thread->index", "%laneid": "LANE", "global_smem": "0"}
SPECIAL |= {f"%ctaid.{axis}": f"block[{index}]" for index, axis in enumerate("xyz")}
SPECIAL |= {f"%nctaid.{axis}": f"launch.grid[{index}]" for index, axis in enumerate("xyz")}
# Copies and products are done at once, so there is nothing to wait for.
IGNORED = ("cp.async.commit", "cp.async.wait", "createpolicy", "fence", "wgmma.commit", "wgmma.fence", "wgmma.wait")
ANY_FORMULAS = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}"}
INTEGER_FORMULAS = ANY_FORMULAS | {
    "mad": "{0} * {1} + {2}",
    "rem": "{0} % {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "{1} > 63 ? 0 : {0} << {1}",
    "shr": "{0} >> ({1} > 63 ? 63 : {1})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "popc": "__builtin_popcountl({0})",
    "prmt": "permute({0}, {1}, {2})",
    "bfe": "{0} << (64 - {1} - {2}) >> (64 - {2})",
}
FLOAT_FORMULAS = ANY_FORMULAS | {
    "fma": "fmaf({0}, {1}, {2})",
    "abs": "fabsf({0})",
    "min": "fminf({0}, {1})",
    "max": "fmaxf({0}, {1})",
    "ex2": "exp2f({0})",
    "rsqrt": "1 / sqrtf({0})",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDINGS = {"rmi": "floorf", "rzi": "truncf"}
SHUFFLES = {"bfly": "LANE ^ {0}", "idx": "{0} % 32", "up": "LANE < {0} ? LANE : LANE - {0}"}


class NotEmulated(Exception):
    pass


def width(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0])


def value(bits, kind, flushes=False):
    """Integers are widened to 64 bits, and cut back when they are written."""
    if "f" in kind:
        return f"{'flushed' * flushes}(from_{kind}({bits}))"
    if kind == "pred":
        return f"({bits} & 1)"
    sign = "" if kind[0] == "s" else "u"
    return f"({sign}int64_t)({sign}int{width(kind)}_t)({bits})"


def encoded(expression, kind, flushes=False):
    if "f" in kind:
        return f"to_{kind}({'flushed' * flushes}({expression}))"
    return f"((Bits)({expression}) & {(1 << width(kind)) - 1}ul)"


class Instruction:
    """A method for each operation that is no plain formula."""

    def __init__(self, opcode, operands, labels):
        self.name, *self.words = re.split(r"\.|::", opcode)
        self.kinds = [word for word in self.words if TYPE.fullmatch(word)]
        self.operands, self.labels, self.flushes = operands, labels, "ftz" in self.words
        self.is_bfloat = int("bf16" in self.words)

    def translated(self):
        return getattr(self, f"_{self.name}", self._formula)()

    def _formula(self):
        (target, *sources), (kind,) = self.operands, self.kinds
        formula = (FLOAT_FORMULAS if "f" in kind else INTEGER_FORMULAS)[self.name]
        if (half := kind.removesuffix("x2")) != kind:
            high, low = ([value(f"({source} >> {shift})", half) for source in sources] for shift in (16, 0))
            return f"{target} = {encoded(formula.format(*high), half)} << 16 | {encoded(formula.format(*low), half)};"
        result = f"s{2 * width(kind)}" if "wide" in self.words else kind
        kinds = [kind, "u32" if self.name in ("shl", "shr") else kind, result]
        expression = formula.format(*map(value, sources, kinds, itertools.repeat(self.flushes)))
        if "hi" in self.words:
            expression = f"(__int128){expression} >> {width(kind)}"
        return f"{target} = {encoded(expression, result, self.flushes)};"

    def _mov(self):
        (target, source), (kind,) = self.operands, self.kinds
        if isinstance(target, list):
            step = width(kind) // len(target)
            return "".join(f"{t} = {encoded(f'{source} >> {i * step}', f'b{step}')};" for i, t in enumerate(target))
        if isinstance(source, list):
            step = width(kind) // len(source)
            source = " | ".join(f"{encoded(part, f'b{step}')} << {i * step}" for i, part in enumerate(source))
        return f"{target} = {encoded(source, kind.replace('f', 'b'))};"

    def _selp(self):
        target, first, second, condition = self.operands
        return f"{target} = {encoded(f'{condition} ? {first} : {second}', f'b{width(self.kinds[0])}')};"

    def _setp(self):
        (target, *sources), test = self.operands, self.words[0]
        first, second = (value(source, self.kinds[0], self.flushes) for source in sources)
        ordered = f"!isunordered({first}, {second})" if "f" in self.kinds[0] else "1"
        return f"{target} = {ordered} ? {first} {COMPARISONS[test[:2]]} {second} : {int(test.endswith('u'))};"

    def _cvt(self):
        (target, *sources), (result, kind) = self.operands, self.kinds
        rounding = ROUNDINGS.get(self.words[0], "")
        cast = "" if "f" in result else "(int64_t)"
        parts = [
            encoded(f"{cast}{rounding}({value(source, kind, self.flushes)})", result.removesuffix("x2"))
            for source in sources
        ]
        if result == "s8":  # Its register is wider, and gets the sign.
            return f"{target} = {value(parts[0], result)};"
        return f"{target} = {' << 16 | '.join(parts)};"

    def _cells(self, address, registers):
        """Pairs each register with its place in memory, once the whole access is checked."""
        registers, kind = registers if isinstance(registers, list) else [registers], self.kinds[0]
        cell = f"{'' if kind[0] == 's' else 'u'}int{width(kind)}_t"
        start = f"{cell} *cells = ({cell} *){self.words[0]}_at({address}, {len(registers) * width(kind) // 8});"
        return start, [(register, f"cells[{index}]") for index, register in enumerate(registers)]

    def _ld(self):
        start, pairs = self._cells(self.operands[1], self.operands[0])
        return start + "".join(f"{register} = {cell};" for register, cell in pairs)

    def _st(self):
        start, pairs = self._cells(*self.operands[:2])
        return start + "".join(f"{cell} = {register};" for register, cell in pairs)

    def _cp(self):
        target, source, size, *present = self.operands
        return f"copy_to_shared({target}, {source}, {size}, {present[0] if present else size});"

    def _bra(self):
        return f"goto {self.operands[0]};"

    def _ret(self):
        return "return FINISHED;"

    def _bar(self):
        return self._stop("AT_WARP_SYNC" if "warp" in self.words else "AT_BARRIER")

    def _stop(self, why):
        return f"STOP({why}, {next(self.labels)});"

    def _exchanged(self, give, take):
        return f"thread->exchanges++; {give} {self._stop('AT_WARP_SYNC')} {take}"

    def _shfl(self):
        target, source, distance, *_ = self.operands
        lane = SHUFFLES[self.words[1]].format(distance)
        return self._exchanged(f"EXCHANGE->words[LANE] = {source};", f"{target} = EXCHANGE->words[{lane}];")

    def _redux(self):
        (target, source, _), (kind,) = self.operands, self.kinds
        step = INTEGER_FORMULAS[self.words[1]].format(value(target, kind), value("EXCHANGE->words[lane]", kind))
        take = f"{target} = EXCHANGE->words[0]; for (int lane = 1; lane < 32; lane++) {target} = {encoded(step, kind)};"
        return self._exchanged(f"EXCHANGE->words[LANE] = {source};", take)

    def _fragments(self, address, registers, move):
        place = f"*fragment_at(thread, {{}}, {{}}, {int('trans' in self.words)})"
        moves = [move.format(r, place.format(i, 0), place.format(i, 1)) for i, r in enumerate(registers)]
        return self._exchanged(f"EXCHANGE->words[LANE] = {address};", "".join(moves)) + self._stop("AT_WARP_SYNC")

    def _ldmatrix(self):
        return self._fragments(self.operands[1], self.operands[0], "{0} = {1} | (Bits){2} << 16;")

    def _stmatrix(self):
        return self._fragments(*self.operands, "{1} = {0}; {2} = {0} >> 16;")

    def _given(self, side, registers):
        return "".join(f"give_{side}(thread, {i}, {pair}, {self.is_bfloat});" for i, pair in enumerate(registers))

    def _accumulated(self, targets, sums, descriptor=0, is_transposed=0):
        return "".join(
            f"{target} = accumulate(thread, {part}, {total}, {descriptor}, {is_transposed}, {self.is_bfloat});"
            for part, (target, total) in enumerate(zip(targets, sums, strict=True))
        )

    def _mma(self):
        targets, a, b, sums = self.operands
        if "m16n8k16" not in self.words:
            raise KeyError(self.words)
        return self._exchanged(self._given("a", a) + self._given("b", b), self._accumulated(targets, sums))

    def _wgmma(self):
        targets, a, b, adds, _, _, *transposes = self.operands
        described = f"give_described_a(thread, {a}, {transposes[0]}, {self.is_bfloat});"
        sums = [f"{adds} ? {target} : 0" for target in targets]
        give = self._given("a", a) if isinstance(a, list) else described
        return self._exchanged(give, self._accumulated(targets, sums, b, transposes[-1]))


class Kernel:
    def __init__(self, ptx):
        head, body = re.fullmatch(r".*?\.entry(.*?)\{(.*?)\n\$L__func_end.*", re.sub("//.*", "", ptx), re.S).groups()
        self.parameter_sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", head)]
        self._registers, self._labels = {}, itertools.count(1)
        body = re.sub(r"\.loc\s.*|\.(reg|pragma)\s[^;]*;", "", body)
        lines = "\n".join(self._statement(text.strip()) for text in re.findall(r"\$\w+:|[a-z@][^;]*;", body))
        self.source = (
            f'#define REGISTERS {len(self._registers)}\n#include "machine.h"\n'
            "static Stop resume(Thread *thread) { Bits *R = thread->registers; switch (thread->resume_at) { case 0:;\n"
            f"{lines}\n}} return FINISHED; }}\n"
        )

    def _statement(self, text):
        if text.endswith(":"):
            return f"{text};"
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?([\w.:]+)(.*);", text, re.S).groups()
        if opcode.startswith(IGNORED):
            return ""
        operands = [self._operand(each) for each in re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)]
        try:
            code = Instruction(opcode, operands, self._labels).translated()
        except (KeyError, ValueError) as error:
            raise NotEmulated(f"not emulated: {text}") from error
        return f"{f'if ({negated}{self._operand(guard)}) ' if guard else ''}{{ {code} }}"

    def _operand(self, text):
        """As C for its bits, or a list of those."""
        text = text.strip()
        if text[0] == "{":
            return [self._operand(each) for each in text[1:-1].split(",")]
        if text[0] == "[":
            return " + ".join(self._operand(each) for each in text[1:-1].split("+"))
        if parameter := re.fullmatch(r"\w+_param_(\d+)", text):
            return str(8 * int(parameter[1]))
        if text[0] == "$" or text in SPECIAL:
            return SPECIAL.get(text, text)
        if text[0] in "-0123456789":
            return f"({text.replace('0f', '0x', text.startswith('0f')).removesuffix('U')}ul)"
        if not re.fullmatch(r"%(p|r|rs|rd)\d+|\w+", text):
            raise NotEmulated(f"not emulated: {text}")
        return f"R[{self._registers.setdefault(text, len(self._registers))}]"
