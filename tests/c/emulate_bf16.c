/* Does vdpbf16ps in a handler of SIGILL, for a CPU that has the rest of AVX-512.
 *
 * A ud2 in front of the instruction sends it here on a CPU that has it too.
 */
#define _GNU_SOURCE
#include <cpuid.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

atomic_long emulated;

/* The parts of the XSAVE area, in which the kernel has put the thread's vector registers. */
enum { XMM = 1, YMM_HIGH = 2, MASKS = 5, ZMM_HIGH = 6, ZMM_16_TO_31 = 7, HEADER = 512 };
static unsigned offset[8] = {[XMM] = 160}, size[8] = {[XMM] = 256};

typedef union {
    uint32_t pair[16];
    float sum[16];
    char byte[64];
} vector;

/* A part that is marked as unused stands for zeros, whatever its bytes are. */
static char *part(char *area, int which) {
    uint64_t *used = (uint64_t *)(area + HEADER);
    if (!(*used >> which & 1)) memset(area + offset[which], 0, size[which]);
    *used |= 1u << which;
    return area + offset[which];
}

static char *quarter(char *area, int number, int which) {
    if (number >= 16) return part(area, ZMM_16_TO_31) + 64 * (number - 16) + 16 * which;
    if (which >= 2) return part(area, ZMM_HIGH) + 32 * number + 16 * (which - 2);
    return part(area, which ? YMM_HIGH : XMM) + 16 * number;
}

static vector read_register(char *area, int number) {
    vector value;
    for (int i = 0; i < 4; i++) memcpy(value.byte + 16 * i, quarter(area, number, i), 16);
    return value;
}

/* Decode a memory operand, and move `next` past it. A short displacement counts in `unit`s. */
static const char *address(const uint8_t *code, const greg_t *saved, int unit, const uint8_t **next) {
    static const int general[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                  REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                  REG_R12, REG_R13, REG_R14, REG_R15};
    int mode = code[5] >> 6, base = code[5] & 7, has_index = base == 4;
    intptr_t total = 0;
    if (has_index) {
        int sib = *(*next)++, index = (sib >> 3 & 7) | !(code[1] & 0x40) << 3;
        if (index != 4) total = (uintptr_t)saved[general[index]] << (sib >> 6);
        base = sib & 7;
    }
    int has_base = mode || base != 5;
    if (has_base) total += saved[general[base | !(code[1] & 0x20) << 3]];
    if (mode == 1) total += (int8_t)*(*next)++ * unit;
    if (mode == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, *next, 4);
        total += displacement, *next += 4;
    }
    return has_base || has_index ? (const char *)total : (const char *)*next + total;
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
static float widened(uint32_t bits) { return flushed((vector){{bits << 16}}.sum[0]); }

static float dot(float sum, uint32_t a, uint32_t b) {
    sum = flushed(fmaf(widened(a >> 16), widened(b >> 16), flushed(sum)));
    return flushed(fmaf(widened(a), widened(b), sum));
}

static void emulate(int number, siginfo_t *info, void *context) {
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    char *area = (char *)((ucontext_t *)context)->uc_mcontext.fpregs;
    const uint8_t *code = (const uint8_t *)saved[REG_RIP];
    if (code[0] == 0x0f && code[1] == 0x0b) code += 2;
    if (code[0] != 0x62 || (code[1] & 7) != 2 || (code[2] & 0x87) != 6 || code[4] != 0x52) {
        signal(SIGILL, SIG_DFL);
        return;
    }
    const uint8_t *next = code + 6;
    int result = (code[5] >> 3 & 7) | !(code[1] & 0x80) << 3 | !(code[1] & 0x10) << 4;
    int lanes = 4 << (code[3] >> 5 & 3), is_broadcast = code[3] & 0x10, zeroes = code[3] & 0x80;
    uint64_t mask = code[3] & 7 ? ((uint64_t *)part(area, MASKS))[code[3] & 7] : UINT64_MAX;

    vector sums = read_register(area, result), b;
    vector a = read_register(area, (~code[2] >> 3 & 15) | !(code[3] & 8) << 4);
    if (code[5] >> 6 == 3) {
        b = read_register(area, (code[5] & 7) | !(code[1] & 0x20) << 3 | !(code[1] & 0x40) << 4);
    } else {
        const char *from = address(code, saved, is_broadcast ? 4 : 4 * lanes, &next);
        for (int i = 0; i < lanes; i++)
            if (mask >> i & 1) memcpy(&b.pair[i], from + (is_broadcast ? 0 : 4 * i), 4);
    }
    for (int i = 0; i < 16; i++)
        if (i < lanes && mask >> i & 1) sums.sum[i] = dot(sums.sum[i], a.pair[i], b.pair[i]);
        else if (i >= lanes || zeroes) sums.sum[i] = 0;
    for (int i = 0; i < 4; i++) memcpy(quarter(area, result, i), sums.byte + 16 * i, 16);
    saved[REG_RIP] = (greg_t)next;
    emulated++;
}

__attribute__((constructor)) static void install(void) {
    unsigned unused;
    for (int i = YMM_HIGH; i < 8; i++) __cpuid_count(13, i, size[i], offset[i], unused, unused);
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}
