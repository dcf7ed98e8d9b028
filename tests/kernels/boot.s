# A boot sector that enters 64-bit mode, turns AVX-512 and AMX on, and calls cross.py's `main`.
.section .boot, "ax"
.code16
    cli
    xor %ax, %ax; mov %ax, %ds; mov %ax, %es
    mov $0x1000, %di; mov $0x3000, %cx; rep stosb
    in $0x92, %al; or $2, %al; out %al, $0x92                  # the addresses past 1 MB
    movl $0x2003, 0x1000; movl $0x3003, 0x2000                 # page tables for the first 4 MB
    movl $0x83, 0x3000; movl $0x200083, 0x3008
    mov $0x1000, %eax; mov %eax, %cr3
    mov $0x40620, %eax; mov %eax, %cr4                         # PAE, SSE and XSAVE
    mov $0xC0000080, %ecx; rdmsr; or $0x100, %eax; wrmsr       # long mode
    lgdt segments
    mov $0x80000033, %eax; mov %eax, %cr0
    ljmp $8, $start
.code64
start:
    mov $0x400000, %esp
    mov $0xD, %eax; xor %ecx, %ecx; cpuid; and $0x600E7, %eax  # the vector, mask and tile registers
    xor %ecx, %ecx; xor %edx, %edx; xsetbv
    call main
    mov $word, %esi; mov $8, %ecx; mov $0x8900, %dx; rep outsb
write:                                                         # to the emulator's stdout
    mov %rsi, %rcx; mov %rdi, %rsi; mov $0xE9, %dx; rep outsb
    ret
word: .ascii "Shutdown"
segments: .word 15; .long segments; .word 0; .quad 0x00209A0000000000
.org 510
.word 0xAA55
