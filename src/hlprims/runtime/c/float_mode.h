/* A thread's floating-point mode: how it rounds, and whether a denormal number counts as 0. */
#ifndef HLPRIMS_FLOAT_MODE_H
#define HLPRIMS_FLOAT_MODE_H

#ifdef __x86_64__
enum { FLUSH_DENORMALS = 1 << 15 | 1 << 6 }; /* MXCSR's FTZ for results, and DAZ for operands */
static inline unsigned get_float_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_mode(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
enum { FLUSH_DENORMALS = 1 << 24 }; /* FPCR's FZ, for both */
static inline unsigned get_float_mode(void) {
    unsigned long mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(unsigned long mode) {
    /* A write may empty the pipeline, and a read does not. */
    if (mode != get_float_mode()) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
enum { FLUSH_DENORMALS = 0 };
static inline unsigned get_float_mode(void) { return 0; }
static inline void set_float_mode(unsigned mode) { (void)mode; }
#endif

#endif
