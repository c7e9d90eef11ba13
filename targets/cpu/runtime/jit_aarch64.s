/* Do not edit. generate_assembly.py made this from SHA-256 27241a71e6ef729c773c1d77228440780e7fe035a06e5a47c280f89eac9be196. */
	.text
	.file	"-"
	.globl	pthread_atfork
	.p2align	2
	.type	pthread_atfork,@function
pthread_atfork:
	.cfi_startproc
	mov	x3, xzr
	b	__register_atfork
.Lfunc_end0:
	.size	pthread_atfork, .Lfunc_end0-pthread_atfork
	.cfi_endproc

	.globl	attach_from_python
	.p2align	2
	.type	attach_from_python,@function
attach_from_python:
	.cfi_startproc
	stp	x29, x30, [sp, #-32]!
	.cfi_def_cfa_offset 32
	str	x19, [sp, #16]
	mov	x29, sp
	.cfi_def_cfa w29, 32
	.cfi_offset w19, -16
	.cfi_offset w30, -24
	.cfi_offset w29, -32
	ldr	x8, [x1, #56]
	adrp	x9, launch_or_raise
	add	x9, x9, :lo12:launch_or_raise
	adrp	x10, barrier
	add	x10, x10, :lo12:barrier
	adrp	x19, process
	stp	x9, x10, [x8]
	adrp	x9, allocate_or_raise
	add	x9, x9, :lo12:allocate_or_raise
	adrp	x10, release_scratch
	add	x10, x10, :lo12:release_scratch
	stp	x9, x10, [x8, #16]
	adrp	x8, may_exceed_cores
	mov	w9, #1
	strb	w9, [x8, :lo12:may_exceed_cores]
	ldr	x8, [x1, #24]
	ldr	x10, [x1, #8]
	ldr	w11, [x1, #40]
	adrp	x9, pool
	adrp	x1, set_up_process
	add	x1, x1, :lo12:set_up_process
	str	x8, [x19, :lo12:process]
	adrp	x8, thread_limit
	add	x8, x8, :lo12:thread_limit
	str	x10, [x9, :lo12:pool]
	stlr	w11, [x8]
	ldr	x0, [x19, :lo12:process]
	bl	pthread_once
	ldr	x8, [x19, :lo12:process]
	ldr	w8, [x8, #4]
	cbz	w8, .LBB1_2
	mov	w0, wzr
	b	.LBB1_5
.LBB1_2:
	adrp	x1, raise_memory_error.nothing
	add	x1, x1, :lo12:raise_memory_error.nothing
	adrp	x0, raise_memory_error.kind
	add	x0, x0, :lo12:raise_memory_error.kind
	add	x3, x29, #24
	mov	x2, x1
	bl	TVMFFIErrorCreate
	cbnz	w0, .LBB1_4
	ldr	x0, [x29, #24]
	bl	TVMFFIErrorSetRaised
	ldr	x0, [x29, #24]
	bl	TVMFFIObjectDecRef
.LBB1_4:
	mov	w0, #-1
.LBB1_5:
	.cfi_def_cfa wsp, 32
	ldr	x19, [sp, #16]
	ldp	x29, x30, [sp], #32
	.cfi_def_cfa_offset 0
	.cfi_restore w19
	.cfi_restore w30
	.cfi_restore w29
	ret
.Lfunc_end1:
	.size	attach_from_python, .Lfunc_end1-attach_from_python
	.cfi_endproc

	.p2align	2
	.type	launch_or_raise,@function
launch_or_raise:
	.cfi_startproc
	stp	x29, x30, [sp, #-96]!
	.cfi_def_cfa_offset 96
	stp	x28, x27, [sp, #16]
	stp	x26, x25, [sp, #32]
	stp	x24, x23, [sp, #48]
	stp	x22, x21, [sp, #64]
	stp	x20, x19, [sp, #80]
	mov	x29, sp
	.cfi_def_cfa w29, 96
	.cfi_offset w19, -8
	.cfi_offset w20, -16
	.cfi_offset w21, -24
	.cfi_offset w22, -32
	.cfi_offset w23, -40
	.cfi_offset w24, -48
	.cfi_offset w25, -56
	.cfi_offset w26, -64
	.cfi_offset w27, -72
	.cfi_offset w28, -80
	.cfi_offset w30, -88
	.cfi_offset w29, -96
	.cfi_remember_state
	sub	sp, sp, #1, lsl #12
	sub	sp, sp, #448
	adrp	x8, thread_limit
	add	x8, x8, :lo12:thread_limit
	mov	x23, x1
	ldar	w9, [x8]
	mov	x21, x0
	adrp	x24, pool
	cmp	w9, #2
	b.lt	.LBB2_4
	ldr	x9, [x24, :lo12:pool]
	mov	w10, #1
.LBB2_2:
	ldaxr	w11, [x9]
	stlxr	w12, w10, [x9]
	cbnz	w12, .LBB2_2
	cmp	w11, #0
	cset	w27, eq
	b	.LBB2_5
.LBB2_4:
	mov	w27, wzr
.LBB2_5:
	add	x28, sp, #48
	str	x28, [sp, #48]
	cbz	w27, .LBB2_9
	ldar	w20, [x8]
	bl	sched_getcpu
	ldr	x8, [x24, :lo12:pool]
	ldr	w9, [x8, #8]
	cbz	w9, .LBB2_10
	ldr	w9, [x8, #16]
	cmp	w0, w9
	b.ne	.LBB2_10
	adrp	x9, start_workers.last_cpu
	ldr	w9, [x9, :lo12:start_workers.last_cpu]
	cmp	w0, w9
	cset	w9, ne
	b	.LBB2_11
.LBB2_9:
	mov	w8, #1
	b	.LBB2_34
.LBB2_10:
	mov	w9, #1
.LBB2_11:
	ldrsw	x26, [x8, #12]
	adrp	x25, start_workers.cores
	str	w9, [sp, #44]
	cbz	w9, .LBB2_16
	add	x22, x8, #120
	str	w0, [sp, #28]
	mov	w0, wzr
	mov	w1, #128
	mov	x2, x22
	str	x26, [sp, #16]
	bl	sched_getaffinity
	cbnz	w0, .LBB2_14
	bl	getpid
	add	x2, sp, #176
	mov	w1, #128
	add	x19, sp, #176
	bl	sched_getaffinity
	cbz	w0, .LBB2_62
.LBB2_14:
	movi	v0.2d, #0000000000000000
	stp	q0, q0, [x22]
	stp	q0, q0, [x22, #32]
	stp	q0, q0, [x22, #64]
	stp	q0, q0, [x22, #96]
.LBB2_15:
	ldr	x8, [x24, :lo12:pool]
	mov	w0, #128
	add	x1, x8, #120
	bl	__sched_cpucount
	adrp	x25, start_workers.cores
	adrp	x8, start_workers.last_cpu
	ldr	x9, [x24, :lo12:pool]
	str	w0, [x25, :lo12:start_workers.cores]
	ldr	w0, [sp, #28]
	ldr	x26, [sp, #16]
	str	w0, [x8, :lo12:start_workers.last_cpu]
	mov	w8, #1
	str	w0, [x9, #16]
	str	w8, [x9, #8]
.LBB2_16:
	ldr	w9, [x25, :lo12:start_workers.cores]
	adrp	x8, may_exceed_cores
	ldrb	w8, [x8, :lo12:may_exceed_cores]
	cmp	w9, #0
	ccmp	w20, w9, #4, ne
	cset	w10, le
	orr	w10, w10, w8
	adrp	x8, shares_cores
	add	x8, x8, :lo12:shares_cores
	tst	w10, #0x1
	ldar	w10, [x8]
	ldr	w11, [x25, :lo12:start_workers.cores]
	csel	w20, w20, w9, ne
	cmp	w20, w11
	cset	w9, gt
	cmp	w10, w9
	b.eq	.LBB2_18
	stlr	w9, [x8]
.LBB2_18:
	sub	w19, w20, #1
	cmp	w26, w19
	b.ge	.LBB2_24
	str	w27, [sp, #40]
	mov	w27, w0
	add	x0, sp, #432
	str	x23, [sp, #32]
	bl	sigfillset
	add	x1, sp, #432
	add	x2, sp, #304
	mov	w0, #2
	bl	pthread_sigmask
	ldr	x8, [x24, :lo12:pool]
	ldr	w9, [x8, #12]
	cmp	w9, w19
	b.ge	.LBB2_23
	add	x8, x8, x26, lsl #6
	adrp	x23, worker_main
	add	x23, x23, :lo12:worker_main
	add	x22, x8, #256
.LBB2_21:
	add	x0, x22, #8
	mov	x1, xzr
	mov	x2, x23
	mov	x3, x22
	bl	pthread_create
	cbnz	w0, .LBB2_23
	ldr	x8, [x24, :lo12:pool]
	add	x22, x22, #64
	ldr	w9, [x8, #12]
	add	w9, w9, #1
	cmp	w9, w19
	str	w9, [x8, #12]
	b.lt	.LBB2_21
.LBB2_23:
	add	x1, sp, #304
	mov	w0, #2
	mov	x2, xzr
	bl	pthread_sigmask
	mov	w0, w27
	ldr	w27, [sp, #40]
	ldr	x23, [sp, #32]
.LBB2_24:
	ldr	w8, [x25, :lo12:start_workers.cores]
	cbz	w8, .LBB2_33
	ldr	w8, [sp, #44]
	tbnz	w8, #0, .LBB2_27
	ldr	x8, [x24, :lo12:pool]
	ldr	w8, [x8, #12]
	cmp	w8, w26
	b.le	.LBB2_33
.LBB2_27:
	ldr	x8, [x24, :lo12:pool]
	mov	x26, x23
	mov	w25, w27
	mov	x27, x21
	cmp	w0, #1023
	ldur	q0, [x8, #216]
	ldur	q1, [x8, #232]
	ldur	q2, [x8, #184]
	stp	q0, q1, [sp, #528]
	ldur	q0, [x8, #200]
	ldur	q1, [x8, #120]
	stp	q2, q0, [sp, #496]
	ldur	q2, [x8, #136]
	ldur	q0, [x8, #152]
	stp	q1, q2, [sp, #432]
	ldur	q1, [x8, #168]
	stp	q0, q1, [sp, #464]
	b.hi	.LBB2_29
	mov	w8, w0
	mov	w10, #1
	add	x11, sp, #432
	lsr	x9, x8, #3
	lsl	x8, x10, x8
	and	x9, x9, #0x1ffffff8
	ldr	x10, [x11, x9]
	bic	x8, x10, x8
	str	x8, [x11, x9]
.LBB2_29:
	add	x1, sp, #432
	mov	w0, #128
	add	x19, sp, #432
	bl	__sched_cpucount
	ldr	x8, [x24, :lo12:pool]
	ldr	w9, [x8, #12]
	cmp	w9, #1
	b.lt	.LBB2_32
	sxtw	x22, w0
	mov	x21, xzr
	mov	w23, #264
.LBB2_31:
	add	x9, x8, #120
	cmp	x21, x22
	ldr	x0, [x8, x23]
	csel	x2, x19, x9, lt
	mov	w1, #128
	bl	pthread_setaffinity_np
	ldr	x8, [x24, :lo12:pool]
	add	x21, x21, #1
	add	x23, x23, #64
	ldrsw	x9, [x8, #12]
	cmp	x21, x9
	b.lt	.LBB2_31
.LBB2_32:
	mov	x21, x27
	mov	w27, w25
	mov	x23, x26
.LBB2_33:
	ldr	x8, [x24, :lo12:pool]
	ldr	w8, [x8, #12]
	cmp	w20, w8
	csinc	w8, w20, w8, le
.LBB2_34:
	str	w8, [sp, #56]
	add	x9, x28, #40
	sub	w8, w8, #1
	stp	x21, x23, [sp, #64]
	stp	xzr, xzr, [sp, #80]
	stlr	w8, [x9]
	ldr	w8, [sp, #56]
	cmp	w8, #2
	b.lt	.LBB2_40
	mov	x8, xzr
	mov	w9, #256
	add	x10, sp, #48
.LBB2_36:
	ldr	x11, [x24, :lo12:pool]
	add	x8, x8, #1
	add	x11, x11, x9
	add	x9, x9, #64
	stlr	x10, [x11]
	ldrsw	x11, [sp, #56]
	sub	x12, x11, #1
	cmp	x8, x12
	b.lt	.LBB2_36
	cmp	w11, #1
	b.le	.LBB2_40
	ldr	x8, [x24, :lo12:pool]
	add	x8, x8, #4
	ldar	w8, [x8]
	cbz	w8, .LBB2_40
	ldr	x8, [x24, :lo12:pool]
	add	x0, x8, #24
	bl	pthread_mutex_lock
	ldr	x8, [x24, :lo12:pool]
	add	x0, x8, #72
	bl	pthread_cond_broadcast
	ldr	x8, [x24, :lo12:pool]
	add	x0, x8, #24
	bl	pthread_mutex_unlock
.LBB2_40:
	ldp	x8, x2, [sp, #64]
	add	x1, sp, #48
	mov	w0, wzr
	add	x19, sp, #48
	blr	x8
	cbz	w0, .LBB2_42
	add	x8, x19, #44
	mov	w9, #1
	stlr	w9, [x8]
.LBB2_42:
	add	x8, x19, #40
	ldar	w8, [x8]
	cbz	w8, .LBB2_44
	add	x1, sp, #432
	mov	w0, #1
	bl	clock_gettime
	ldp	x8, x9, [sp, #432]
	mov	x10, #-51712
	movk	x10, #50277, lsl #16
	neg	x9, x9
	madd	x19, x8, x10, x9
	b	.LBB2_45
.LBB2_44:
	mov	x19, xzr
.LBB2_45:
	add	x8, sp, #48
	add	x20, x8, #40
	ldar	w8, [x20]
	cbz	w8, .LBB2_51
	mov	w22, #51712
	mov	w23, #37857
	adrp	x21, shares_cores
	add	x21, x21, :lo12:shares_cores
	movk	w22, #15258, lsl #16
	movk	w23, #4, lsl #16
	b	.LBB2_49
.LBB2_47:
	bl	sched_yield
.LBB2_48:
	ldar	w8, [x20]
	cbz	w8, .LBB2_51
.LBB2_49:
	ldar	w8, [x21]
	cbnz	w8, .LBB2_47
	add	x1, sp, #432
	mov	w0, #1
	bl	clock_gettime
	ldp	x8, x9, [sp, #432]
	add	x9, x9, x19
	madd	x8, x8, x22, x9
	cmp	x8, x23
	b.ge	.LBB2_47
	b	.LBB2_48
.LBB2_51:
	tbz	w27, #0, .LBB2_53
	ldr	x8, [x24, :lo12:pool]
	stlr	wzr, [x8]
.LBB2_53:
	add	x8, sp, #48
	add	x19, x8, #44
	ldar	w8, [x19]
	cbz	w8, .LBB2_56
	adrp	x8, process
	ldr	x8, [x8, :lo12:process]
	ldr	w0, [x8, #8]
	bl	pthread_getspecific
	cbz	x0, .LBB2_56
.LBB2_55:
	str	wzr, [x0, #16]
	ldr	x0, [x0]
	cbnz	x0, .LBB2_55
.LBB2_56:
	ldar	w8, [x19]
	cbz	w8, .LBB2_60
	adrp	x1, raise_memory_error.nothing
	add	x1, x1, :lo12:raise_memory_error.nothing
	adrp	x0, raise_memory_error.kind
	add	x0, x0, :lo12:raise_memory_error.kind
	add	x3, sp, #432
	mov	x2, x1
	bl	TVMFFIErrorCreate
	cbnz	w0, .LBB2_59
	ldr	x0, [sp, #432]
	bl	TVMFFIErrorSetRaised
	ldr	x0, [sp, #432]
	bl	TVMFFIObjectDecRef
.LBB2_59:
	mov	w0, #-1
	b	.LBB2_61
.LBB2_60:
	mov	w0, wzr
.LBB2_61:
	add	sp, sp, #1, lsl #12
	add	sp, sp, #448
	.cfi_def_cfa wsp, 96
	ldp	x20, x19, [sp, #80]
	ldp	x22, x21, [sp, #64]
	ldp	x24, x23, [sp, #48]
	ldp	x26, x25, [sp, #32]
	ldp	x28, x27, [sp, #16]
	ldp	x29, x30, [sp], #96
	.cfi_def_cfa_offset 0
	.cfi_restore w19
	.cfi_restore w20
	.cfi_restore w21
	.cfi_restore w22
	.cfi_restore w23
	.cfi_restore w24
	.cfi_restore w25
	.cfi_restore w26
	.cfi_restore w27
	.cfi_restore w28
	.cfi_restore w30
	.cfi_restore w29
	ret
.LBB2_62:
	.cfi_restore_state
	mov	x8, xzr
.LBB2_63:
	ldr	x9, [x22, x8]
	ldr	x10, [x19, x8]
	orr	x9, x10, x9
	str	x9, [x22, x8]
	add	x8, x8, #8
	cmp	x8, #128
	b.ne	.LBB2_63
	adrp	x0, .L.str
	add	x0, x0, :lo12:.L.str
	bl	getenv
	cbnz	x0, .LBB2_68
	adrp	x0, .L.str.1
	add	x0, x0, :lo12:.L.str.1
	bl	getenv
	cbnz	x0, .LBB2_68
	adrp	x0, .L.str.2
	add	x0, x0, :lo12:.L.str.2
	bl	getenv
	cbnz	x0, .LBB2_68
	adrp	x0, .L.str.3
	add	x0, x0, :lo12:.L.str.3
	bl	getenv
	cbz	x0, .LBB2_15
.LBB2_68:
	movi	v0.2d, #0000000000000000
	adrp	x0, note_openmp
	add	x0, x0, :lo12:note_openmp
	add	x1, sp, #96
	str	w20, [sp, #4]
	str	x21, [sp, #8]
	str	x23, [sp, #32]
	str	w27, [sp, #40]
	str	xzr, [sp, #160]
	stp	q0, q0, [sp, #96]
	stp	q0, q0, [sp, #128]
	bl	dl_iterate_phdr
	ldr	w8, [sp, #160]
	cmp	w8, #1
	b.lt	.LBB2_89
	add	x8, sp, #432
	mov	x21, xzr
	add	x19, sp, #304
	sub	x20, x8, #4
	mov	w25, #1
	b	.LBB2_72
.LBB2_70:
	mov	x0, x26
	bl	dlclose
	add	x28, sp, #48
.LBB2_71:
	ldrsw	x8, [sp, #160]
	add	x21, x21, #1
	cmp	x21, x8
	b.ge	.LBB2_89
.LBB2_72:
	add	x8, sp, #96
	mov	w1, #5
	ldr	x0, [x8, x21, lsl #3]
	bl	dlopen
	cbz	x0, .LBB2_71
	adrp	x1, .L.str.7
	add	x1, x1, :lo12:.L.str.7
	mov	x26, x0
	bl	dlsym
	mov	x27, x0
	mov	x0, x26
	adrp	x1, .L.str.8
	add	x1, x1, :lo12:.L.str.8
	bl	dlsym
	mov	x28, x0
	mov	x0, x26
	adrp	x1, .L.str.9
	add	x1, x1, :lo12:.L.str.9
	bl	dlsym
	cbz	x27, .LBB2_70
	cbz	x28, .LBB2_70
	mov	x23, x0
	cbz	x0, .LBB2_70
	blr	x27
	cmp	w0, #1
	b.lt	.LBB2_70
	mov	w24, wzr
.LBB2_78:
	mov	w0, w24
	blr	x28
	cmp	w0, #1024
	b.gt	.LBB2_70
	movi	v0.2d, #0000000000000000
	add	x1, sp, #432
	mov	w0, w24
	stp	q0, q0, [sp, #304]
	stp	q0, q0, [sp, #336]
	stp	q0, q0, [sp, #368]
	stp	q0, q0, [sp, #400]
	blr	x23
	mov	w0, w24
	blr	x28
	cbz	w0, .LBB2_84
	sxtw	x8, w0
	b	.LBB2_82
.LBB2_81:
	sub	x8, x8, #1
	cbz	x8, .LBB2_84
.LBB2_82:
	ldr	w9, [x20, x8, lsl #2]
	cmp	w9, #1023
	b.hi	.LBB2_81
	lsr	x10, x9, #3
	lsl	x9, x25, x9
	and	x10, x10, #0x1ffffff8
	ldr	x11, [x19, x10]
	orr	x9, x11, x9
	str	x9, [x19, x10]
	b	.LBB2_81
.LBB2_84:
	cbnz	w24, .LBB2_86
	add	x0, sp, #304
	add	x1, sp, #176
	mov	w2, #128
	bl	bcmp
	cbnz	w0, .LBB2_70
.LBB2_86:
	mov	x8, xzr
.LBB2_87:
	ldr	x9, [x22, x8]
	ldr	x10, [x19, x8]
	orr	x9, x10, x9
	str	x9, [x22, x8]
	add	x8, x8, #8
	cmp	x8, #128
	b.ne	.LBB2_87
	add	w24, w24, #1
	blr	x27
	cmp	w24, w0
	b.lt	.LBB2_78
	b	.LBB2_70
.LBB2_89:
	ldr	w27, [sp, #40]
	ldr	x23, [sp, #32]
	adrp	x24, pool
	ldr	x21, [sp, #8]
	ldr	w20, [sp, #4]
	b	.LBB2_15
.Lfunc_end2:
	.size	launch_or_raise, .Lfunc_end2-launch_or_raise
	.cfi_endproc

	.p2align	2
	.type	barrier,@function
barrier:
	.cfi_startproc
	sub	sp, sp, #96
	.cfi_def_cfa_offset 96
	stp	x29, x30, [sp, #16]
	str	x25, [sp, #32]
	stp	x24, x23, [sp, #48]
	stp	x22, x21, [sp, #64]
	stp	x20, x19, [sp, #80]
	add	x29, sp, #16
	.cfi_def_cfa w29, 80
	.cfi_offset w19, -8
	.cfi_offset w20, -16
	.cfi_offset w21, -24
	.cfi_offset w22, -32
	.cfi_offset w23, -40
	.cfi_offset w24, -48
	.cfi_offset w25, -64
	.cfi_offset w30, -72
	.cfi_offset w29, -80
	ldr	x19, [x1]
	add	x20, x19, #36
	add	x8, x19, #32
	ldar	w21, [x20]
.LBB3_1:
	ldaxr	w9, [x8]
	add	w9, w9, #1
	stlxr	w10, w9, [x8]
	cbnz	w10, .LBB3_1
	ldr	w10, [x1, #8]
	cmp	w9, w10
	b.ne	.LBB3_5
	stlr	wzr, [x8]
.LBB3_4:
	ldaxr	w8, [x20]
	add	w8, w8, #1
	stlxr	w9, w8, [x20]
	cbnz	w9, .LBB3_4
.LBB3_5:
	ldar	w8, [x20]
	cmp	w8, w21
	b.ne	.LBB3_7
	mov	x1, sp
	mov	w0, #1
	bl	clock_gettime
	ldp	x8, x9, [sp]
	mov	x10, #-51712
	movk	x10, #50277, lsl #16
	neg	x9, x9
	madd	x22, x8, x10, x9
	b	.LBB3_8
.LBB3_7:
	mov	x22, xzr
.LBB3_8:
	add	x8, x19, #36
	ldar	w8, [x8]
	cmp	w8, w21
	b.ne	.LBB3_15
	mov	w24, #51712
	mov	w25, #37857
	adrp	x23, shares_cores
	add	x23, x23, :lo12:shares_cores
	movk	w24, #15258, lsl #16
	movk	w25, #4, lsl #16
	b	.LBB3_12
.LBB3_10:
	bl	sched_yield
.LBB3_11:
	ldar	w8, [x20]
	cmp	w8, w21
	b.ne	.LBB3_15
.LBB3_12:
	add	x8, x19, #44
	ldar	w8, [x8]
	cbnz	w8, .LBB3_15
	ldar	w8, [x23]
	cbnz	w8, .LBB3_10
	mov	x1, sp
	mov	w0, #1
	bl	clock_gettime
	ldp	x8, x9, [sp]
	add	x9, x9, x22
	madd	x8, x8, x24, x9
	cmp	x8, x25
	b.ge	.LBB3_10
	b	.LBB3_11
.LBB3_15:
	mov	w0, wzr
	.cfi_def_cfa wsp, 96
	ldp	x20, x19, [sp, #80]
	ldr	x25, [sp, #32]
	ldp	x22, x21, [sp, #64]
	ldp	x24, x23, [sp, #48]
	ldp	x29, x30, [sp, #16]
	add	sp, sp, #96
	.cfi_def_cfa_offset 0
	.cfi_restore w19
	.cfi_restore w20
	.cfi_restore w21
	.cfi_restore w22
	.cfi_restore w23
	.cfi_restore w24
	.cfi_restore w25
	.cfi_restore w30
	.cfi_restore w29
	ret
.Lfunc_end3:
	.size	barrier, .Lfunc_end3-barrier
	.cfi_endproc

	.p2align	2
	.type	allocate_or_raise,@function
allocate_or_raise:
	.cfi_startproc
	sub	sp, sp, #80
	.cfi_def_cfa_offset 80
	stp	x29, x30, [sp, #16]
	stp	x24, x23, [sp, #32]
	stp	x22, x21, [sp, #48]
	stp	x20, x19, [sp, #64]
	add	x29, sp, #16
	.cfi_def_cfa w29, 64
	.cfi_offset w19, -8
	.cfi_offset w20, -16
	.cfi_offset w21, -24
	.cfi_offset w22, -32
	.cfi_offset w23, -40
	.cfi_offset w24, -48
	.cfi_offset w30, -56
	.cfi_offset w29, -64
	.cfi_remember_state
	adrp	x22, process
	mov	x20, x2
	ldr	x8, [x22, :lo12:process]
	ldr	w0, [x8, #8]
	bl	pthread_getspecific
	cmp	x0, #0
	mov	x19, x0
	cset	w24, eq
	cbz	x0, .LBB4_4
	ldr	w8, [x19, #16]
	cbz	w8, .LBB4_5
.LBB4_2:
	mov	x23, x19
	ldr	x19, [x19]
	cmp	x19, #0
	cset	w24, eq
	cbz	x19, .LBB4_7
	ldr	w8, [x19, #16]
	cbnz	w8, .LBB4_2
	b	.LBB4_6
.LBB4_4:
	mov	x23, xzr
	b	.LBB4_7
.LBB4_5:
	mov	x23, xzr
.LBB4_6:
	ldr	x8, [x19, #8]
	mov	x21, x19
	cmp	x8, x20
	b.hs	.LBB4_19
.LBB4_7:
	tbnz	x20, #63, .LBB4_11
	add	x8, x20, #63
	mov	w0, #64
	and	x20, x8, #0xffffffffffffffc0
	add	x1, x20, #64
	bl	aligned_alloc
	cbz	x0, .LBB4_13
	mov	x21, x0
	tbz	w24, #0, .LBB4_15
	mov	x8, xzr
	b	.LBB4_16
.LBB4_11:
	ldr	x8, [x22, :lo12:process]
	ldr	w0, [x8, #8]
	bl	pthread_getspecific
	cbz	x0, .LBB4_20
.LBB4_12:
	str	wzr, [x0, #16]
	ldr	x0, [x0]
	cbnz	x0, .LBB4_12
	b	.LBB4_20
.LBB4_13:
	ldr	x8, [x22, :lo12:process]
	ldr	w0, [x8, #8]
	bl	pthread_getspecific
	cbz	x0, .LBB4_20
.LBB4_14:
	str	wzr, [x0, #16]
	ldr	x0, [x0]
	cbnz	x0, .LBB4_14
	b	.LBB4_20
.LBB4_15:
	ldr	x8, [x19]
.LBB4_16:
	movi	v0.2d, #0000000000000000
	stp	x8, x20, [x21]
	stp	q0, q0, [x21, #16]
	str	q0, [x21, #48]
	cbz	x23, .LBB4_25
	str	x21, [x23]
.LBB4_18:
	mov	x0, x19
	bl	free
.LBB4_19:
	mov	w8, #1
	add	x0, x21, #64
	str	w8, [x21, #16]
.LBB4_20:
	cbnz	x0, .LBB4_24
	adrp	x1, raise_memory_error.nothing
	add	x1, x1, :lo12:raise_memory_error.nothing
	mov	x19, x0
	adrp	x0, raise_memory_error.kind
	add	x0, x0, :lo12:raise_memory_error.kind
	add	x3, sp, #8
	mov	x2, x1
	bl	TVMFFIErrorCreate
	cbnz	w0, .LBB4_23
	ldr	x0, [sp, #8]
	bl	TVMFFIErrorSetRaised
	ldr	x0, [sp, #8]
	bl	TVMFFIObjectDecRef
.LBB4_23:
	mov	x0, x19
.LBB4_24:
	.cfi_def_cfa wsp, 80
	ldp	x20, x19, [sp, #64]
	ldp	x22, x21, [sp, #48]
	ldp	x24, x23, [sp, #32]
	ldp	x29, x30, [sp, #16]
	add	sp, sp, #80
	.cfi_def_cfa_offset 0
	.cfi_restore w19
	.cfi_restore w20
	.cfi_restore w21
	.cfi_restore w22
	.cfi_restore w23
	.cfi_restore w24
	.cfi_restore w30
	.cfi_restore w29
	ret
.LBB4_25:
	.cfi_restore_state
	ldr	x8, [x22, :lo12:process]
	mov	x1, x21
	ldr	w0, [x8, #8]
	bl	pthread_setspecific
	cbz	w0, .LBB4_18
	mov	x0, x21
	bl	free
	ldr	x8, [x22, :lo12:process]
	ldr	w0, [x8, #8]
	bl	pthread_getspecific
	cbz	x0, .LBB4_20
.LBB4_27:
	str	wzr, [x0, #16]
	ldr	x0, [x0]
	cbnz	x0, .LBB4_27
	b	.LBB4_20
.Lfunc_end4:
	.size	allocate_or_raise, .Lfunc_end4-allocate_or_raise
	.cfi_endproc

	.p2align	2
	.type	release_scratch,@function
release_scratch:
	.cfi_startproc
	mov	w0, wzr
	stur	wzr, [x2, #-48]
	ret
.Lfunc_end5:
	.size	release_scratch, .Lfunc_end5-release_scratch
	.cfi_endproc

	.p2align	2
	.type	worker_main,@function
worker_main:
	.cfi_startproc
	sub	sp, sp, #112
	.cfi_def_cfa_offset 112
	stp	x29, x30, [sp, #16]
	str	x27, [sp, #32]
	stp	x26, x25, [sp, #48]
	stp	x24, x23, [sp, #64]
	stp	x22, x21, [sp, #80]
	stp	x20, x19, [sp, #96]
	add	x29, sp, #16
	.cfi_def_cfa w29, 96
	.cfi_offset w19, -8
	.cfi_offset w20, -16
	.cfi_offset w21, -24
	.cfi_offset w22, -32
	.cfi_offset w23, -40
	.cfi_offset w24, -48
	.cfi_offset w25, -56
	.cfi_offset w26, -64
	.cfi_offset w27, -80
	.cfi_offset w30, -88
	.cfi_offset w29, -96
	mov	w21, #51712
	mov	x23, #-51712
	mov	w25, #16959
	mov	w26, #37857
	mov	x19, x0
	movk	w21, #15258, lsl #16
	mov	w22, #1
	movk	x23, #50277, lsl #16
	adrp	x24, shares_cores
	add	x24, x24, :lo12:shares_cores
	movk	w25, #15, lsl #16
	movk	w26, #4, lsl #16
	adrp	x27, pool
.LBB6_1:
	mov	x1, sp
	mov	w0, #1
	bl	clock_gettime
	ldp	x8, x9, [sp]
	ldar	x10, [x19]
	cbz	x10, .LBB6_15
.LBB6_2:
	ldar	x8, [x19]
	cbnz	x8, .LBB6_10
	ldr	x8, [x27, :lo12:pool]
	add	x0, x8, #24
	bl	pthread_mutex_lock
	ldr	x8, [x27, :lo12:pool]
	add	x8, x8, #4
.LBB6_4:
	ldaxr	w9, [x8]
	add	w9, w9, #1
	stlxr	w10, w9, [x8]
	cbnz	w10, .LBB6_4
	b	.LBB6_6
.LBB6_5:
	ldr	x8, [x27, :lo12:pool]
	add	x0, x8, #72
	add	x1, x8, #24
	bl	pthread_cond_wait
.LBB6_6:
	ldar	x8, [x19]
	cbz	x8, .LBB6_5
	ldr	x8, [x27, :lo12:pool]
	add	x8, x8, #4
.LBB6_8:
	ldaxr	w9, [x8]
	sub	w9, w9, #1
	stlxr	w10, w9, [x8]
	cbnz	w10, .LBB6_8
	ldr	x8, [x27, :lo12:pool]
	add	x0, x8, #24
	bl	pthread_mutex_unlock
.LBB6_10:
	ldaxr	x20, [x19]
	stlxr	w8, xzr, [x19]
	cbnz	w8, .LBB6_10
	ldr	x8, [x27, :lo12:pool]
	ldp	x9, x2, [x20, #16]
	mov	x1, x20
	sub	x8, x19, x8
	sub	x8, x8, #256
	lsr	x8, x8, #6
	add	w0, w8, #1
	blr	x9
	cbz	w0, .LBB6_13
	add	x8, x20, #44
	stlr	w22, [x8]
.LBB6_13:
	add	x8, x20, #40
.LBB6_14:
	ldaxr	w9, [x8]
	sub	w9, w9, #1
	stlxr	w10, w9, [x8]
	cbnz	w10, .LBB6_14
	b	.LBB6_1
.LBB6_15:
	neg	x9, x9
	madd	x20, x8, x23, x9
	b	.LBB6_18
.LBB6_16:
	bl	sched_yield
.LBB6_17:
	ldar	x8, [x19]
	cbnz	x8, .LBB6_2
.LBB6_18:
	mov	x1, sp
	mov	w0, #1
	bl	clock_gettime
	ldp	x8, x9, [sp]
	add	x9, x9, x20
	madd	x8, x8, x21, x9
	cmp	x8, x25
	b.gt	.LBB6_2
	ldar	w8, [x24]
	cbnz	w8, .LBB6_16
	mov	x1, sp
	mov	w0, #1
	bl	clock_gettime
	ldp	x8, x9, [sp]
	add	x9, x9, x20
	madd	x8, x8, x21, x9
	cmp	x8, x26
	b.ge	.LBB6_16
	b	.LBB6_17
.Lfunc_end6:
	.size	worker_main, .Lfunc_end6-worker_main
	.cfi_endproc

	.p2align	2
	.type	note_openmp,@function
note_openmp:
	.cfi_startproc
	stp	x29, x30, [sp, #-32]!
	.cfi_def_cfa_offset 32
	stp	x20, x19, [sp, #16]
	mov	x29, sp
	.cfi_def_cfa w29, 32
	.cfi_offset w19, -8
	.cfi_offset w20, -16
	.cfi_offset w30, -24
	.cfi_offset w29, -32
	ldr	x20, [x0, #8]
	adrp	x1, .L.str.4
	add	x1, x1, :lo12:.L.str.4
	mov	x19, x2
	mov	x0, x20
	bl	strstr
	cbnz	x0, .LBB7_3
	adrp	x1, .L.str.5
	add	x1, x1, :lo12:.L.str.5
	mov	x0, x20
	bl	strstr
	cbnz	x0, .LBB7_3
	adrp	x1, .L.str.6
	add	x1, x1, :lo12:.L.str.6
	mov	x0, x20
	bl	strstr
	cbz	x0, .LBB7_4
.LBB7_3:
	ldrsw	x8, [x19, #64]
	add	w9, w8, #1
	str	x20, [x19, x8, lsl #3]
	str	w9, [x19, #64]
.LBB7_4:
	ldr	w8, [x19, #64]
	cmp	w8, #8
	cset	w0, eq
	.cfi_def_cfa wsp, 32
	ldp	x20, x19, [sp, #16]
	ldp	x29, x30, [sp], #32
	.cfi_def_cfa_offset 0
	.cfi_restore w19
	.cfi_restore w20
	.cfi_restore w30
	.cfi_restore w29
	ret
.Lfunc_end7:
	.size	note_openmp, .Lfunc_end7-note_openmp
	.cfi_endproc

	.p2align	2
	.type	set_up_process,@function
set_up_process:
	.cfi_startproc
	stp	x29, x30, [sp, #-32]!
	.cfi_def_cfa_offset 32
	str	x19, [sp, #16]
	mov	x29, sp
	.cfi_def_cfa w29, 32
	.cfi_offset w19, -16
	.cfi_offset w30, -24
	.cfi_offset w29, -32
	adrp	x19, process
	adrp	x1, free_scratch
	add	x1, x1, :lo12:free_scratch
	ldr	x8, [x19, :lo12:process]
	add	x0, x8, #8
	bl	pthread_key_create
	cbz	w0, .LBB8_2
	mov	w8, wzr
	b	.LBB8_3
.LBB8_2:
	adrp	x2, after_fork
	add	x2, x2, :lo12:after_fork
	mov	x0, xzr
	mov	x1, xzr
	mov	x3, xzr
	bl	__register_atfork
	cmp	w0, #0
	cset	w8, eq
.LBB8_3:
	ldr	x9, [x19, :lo12:process]
	str	w8, [x9, #4]
	.cfi_def_cfa wsp, 32
	ldr	x19, [sp, #16]
	ldp	x29, x30, [sp], #32
	.cfi_def_cfa_offset 0
	.cfi_restore w19
	.cfi_restore w30
	.cfi_restore w29
	ret
.Lfunc_end8:
	.size	set_up_process, .Lfunc_end8-set_up_process
	.cfi_endproc

	.p2align	2
	.type	free_scratch,@function
free_scratch:
	.cfi_startproc
	cbz	x0, .LBB9_4
	stp	x29, x30, [sp, #-32]!
	.cfi_def_cfa_offset 32
	str	x19, [sp, #16]
	mov	x29, sp
	.cfi_def_cfa w29, 32
	.cfi_offset w19, -16
	.cfi_offset w30, -24
	.cfi_offset w29, -32
.LBB9_2:
	ldr	x19, [x0]
	bl	free
	mov	x0, x19
	cbnz	x19, .LBB9_2
	.cfi_def_cfa wsp, 32
	ldr	x19, [sp, #16]
	ldp	x29, x30, [sp], #32
	.cfi_def_cfa_offset 0
	.cfi_restore w19
	.cfi_restore w30
	.cfi_restore w29
.LBB9_4:
	ret
.Lfunc_end9:
	.size	free_scratch, .Lfunc_end9-free_scratch
	.cfi_endproc

	.p2align	2
	.type	after_fork,@function
after_fork:
	.cfi_startproc
	stp	x29, x30, [sp, #-32]!
	.cfi_def_cfa_offset 32
	str	x19, [sp, #16]
	mov	x29, sp
	.cfi_def_cfa w29, 32
	.cfi_offset w19, -16
	.cfi_offset w30, -24
	.cfi_offset w29, -32
	adrp	x19, pool
	ldr	x8, [x19, :lo12:pool]
	ldr	w9, [x8, #12]
	cmp	w9, #1
	b.lt	.LBB10_3
	mov	x9, xzr
	mov	w10, #256
.LBB10_2:
	add	x8, x8, x10
	add	x9, x9, #1
	add	x10, x10, #64
	stlr	xzr, [x8]
	ldr	x8, [x19, :lo12:pool]
	ldrsw	x11, [x8, #12]
	cmp	x9, x11
	b.lt	.LBB10_2
.LBB10_3:
	stlr	wzr, [x8]
	mov	x9, #-4294967296
	mov	x1, xzr
	ldr	x8, [x19, :lo12:pool]
	add	x8, x8, #4
	stlr	wzr, [x8]
	ldr	x8, [x19, :lo12:pool]
	add	x0, x8, #24
	stur	x9, [x8, #12]
	bl	pthread_mutex_init
	ldr	x8, [x19, :lo12:pool]
	add	x0, x8, #72
	mov	x1, xzr
	.cfi_def_cfa wsp, 32
	ldr	x19, [sp, #16]
	ldp	x29, x30, [sp], #32
	.cfi_def_cfa_offset 0
	.cfi_restore w19
	.cfi_restore w30
	.cfi_restore w29
	b	pthread_cond_init
.Lfunc_end10:
	.size	after_fork, .Lfunc_end10-after_fork
	.cfi_endproc

	.type	may_exceed_cores,@object
	.local	may_exceed_cores
	.comm	may_exceed_cores,1,4
	.type	thread_limit,@object
	.local	thread_limit
	.comm	thread_limit,4,4
	.type	pool,@object
	.local	pool
	.comm	pool,8,8
	.type	start_workers.last_cpu,@object
	.data
	.p2align	2, 0x0
start_workers.last_cpu:
	.word	4294967295
	.size	start_workers.last_cpu, 4

	.type	start_workers.cores,@object
	.local	start_workers.cores
	.comm	start_workers.cores,4,4
	.type	shares_cores,@object
	.local	shares_cores
	.comm	shares_cores,4,4
	.type	.L.str,@object
	.section	.rodata.str1.1,"aMS",@progbits,1
.L.str:
	.asciz	"OMP_PROC_BIND"
	.size	.L.str, 14

	.type	.L.str.1,@object
.L.str.1:
	.asciz	"OMP_PLACES"
	.size	.L.str.1, 11

	.type	.L.str.2,@object
.L.str.2:
	.asciz	"GOMP_CPU_AFFINITY"
	.size	.L.str.2, 18

	.type	.L.str.3,@object
.L.str.3:
	.asciz	"KMP_AFFINITY"
	.size	.L.str.3, 13

	.type	.L.str.4,@object
.L.str.4:
	.asciz	"libgomp"
	.size	.L.str.4, 8

	.type	.L.str.5,@object
.L.str.5:
	.asciz	"libomp"
	.size	.L.str.5, 7

	.type	.L.str.6,@object
.L.str.6:
	.asciz	"libiomp"
	.size	.L.str.6, 8

	.type	.L.str.7,@object
.L.str.7:
	.asciz	"omp_get_num_places"
	.size	.L.str.7, 19

	.type	.L.str.8,@object
.L.str.8:
	.asciz	"omp_get_place_num_procs"
	.size	.L.str.8, 24

	.type	.L.str.9,@object
.L.str.9:
	.asciz	"omp_get_place_proc_ids"
	.size	.L.str.9, 23

	.type	process,@object
	.local	process
	.comm	process,8,8
	.type	raise_memory_error.kind,@object
	.section	.data.rel.ro,"aw",@progbits
	.p2align	3, 0x0
raise_memory_error.kind:
	.xword	.L.str.10
	.xword	11
	.size	raise_memory_error.kind, 16

	.type	.L.str.10,@object
	.section	.rodata.str1.1,"aMS",@progbits,1
.L.str.10:
	.asciz	"MemoryError"
	.size	.L.str.10, 12

	.type	raise_memory_error.nothing,@object
	.section	.data.rel.ro,"aw",@progbits
	.p2align	3, 0x0
raise_memory_error.nothing:
	.xword	.L.str.11
	.xword	0
	.size	raise_memory_error.nothing, 16

	.type	.L.str.11,@object
	.section	.rodata.str1.1,"aMS",@progbits,1
.L.str.11:
	.zero	1
	.size	.L.str.11, 1

	.section	".note.GNU-stack","",@progbits
