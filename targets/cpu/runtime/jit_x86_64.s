/* Do not edit. generate_assembly.py made this from SHA-256 27241a71e6ef729c773c1d77228440780e7fe035a06e5a47c280f89eac9be196. */
	.text
	.file	"-"
	.globl	pthread_atfork
	.p2align	4, 0x90
	.type	pthread_atfork,@function
pthread_atfork:
	.cfi_startproc
	xorl	%ecx, %ecx
	jmp	__register_atfork@PLT
.Lfunc_end0:
	.size	pthread_atfork, .Lfunc_end0-pthread_atfork
	.cfi_endproc

	.globl	attach_from_python
	.p2align	4, 0x90
	.type	attach_from_python,@function
attach_from_python:
	.cfi_startproc
	pushq	%rax
	.cfi_def_cfa_offset 16
	movq	56(%rsi), %rax
	leaq	launch_or_raise(%rip), %rcx
	movq	%rcx, (%rax)
	leaq	barrier(%rip), %rcx
	movq	%rcx, 8(%rax)
	leaq	allocate_or_raise(%rip), %rcx
	movq	%rcx, 16(%rax)
	leaq	release_scratch(%rip), %rcx
	movq	%rcx, 24(%rax)
	movb	$1, may_exceed_cores(%rip)
	movq	8(%rsi), %rax
	movq	24(%rsi), %rcx
	movl	40(%rsi), %edx
	movq	%rax, pool(%rip)
	movq	%rcx, process(%rip)
	xchgl	%edx, thread_limit(%rip)
	movq	process(%rip), %rdi
	leaq	set_up_process(%rip), %rsi
	callq	pthread_once@PLT
	movq	process(%rip), %rcx
	xorl	%eax, %eax
	cmpl	$0, 4(%rcx)
	je	.LBB1_1
	popq	%rcx
	.cfi_def_cfa_offset 8
	retq
.LBB1_1:
	.cfi_def_cfa_offset 16
	leaq	raise_memory_error.kind(%rip), %rdi
	leaq	raise_memory_error.nothing(%rip), %rdx
	movq	%rsp, %rcx
	movq	%rdx, %rsi
	callq	TVMFFIErrorCreate@PLT
	testl	%eax, %eax
	jne	.LBB1_3
	movq	(%rsp), %rdi
	callq	TVMFFIErrorSetRaised@PLT
	movq	(%rsp), %rdi
	callq	TVMFFIObjectDecRef@PLT
.LBB1_3:
	movl	$-1, %eax
	popq	%rcx
	.cfi_def_cfa_offset 8
	retq
.Lfunc_end1:
	.size	attach_from_python, .Lfunc_end1-attach_from_python
	.cfi_endproc

	.p2align	4, 0x90
	.type	launch_or_raise,@function
launch_or_raise:
	.cfi_startproc
	pushq	%rbp
	.cfi_def_cfa_offset 16
	pushq	%r15
	.cfi_def_cfa_offset 24
	pushq	%r14
	.cfi_def_cfa_offset 32
	pushq	%r13
	.cfi_def_cfa_offset 40
	pushq	%r12
	.cfi_def_cfa_offset 48
	pushq	%rbx
	.cfi_def_cfa_offset 56
	subq	$4552, %rsp
	.cfi_def_cfa_offset 4608
	.cfi_offset %rbx, -56
	.cfi_offset %r12, -48
	.cfi_offset %r13, -40
	.cfi_offset %r14, -32
	.cfi_offset %r15, -24
	.cfi_offset %rbp, -16
	movl	thread_limit(%rip), %eax
	cmpl	$2, %eax
	jl	.LBB2_1
	movq	pool(%rip), %rax
	movl	$1, %ecx
	xchgl	%ecx, (%rax)
	testl	%ecx, %ecx
	sete	%r13b
	jmp	.LBB2_3
.LBB2_1:
	xorl	%r13d, %r13d
.LBB2_3:
	leaq	24(%rsp), %rbx
	movq	%rbx, 24(%rsp)
	movl	$1, %eax
	testb	%r13b, %r13b
	je	.LBB2_56
	movq	%rdi, 80(%rsp)
	movq	%rsi, 88(%rsp)
	movl	thread_limit(%rip), %ebp
	callq	sched_getcpu@PLT
	movq	pool(%rip), %r12
	movb	$1, %cl
	cmpl	$0, 8(%r12)
	je	.LBB2_7
	cmpl	16(%r12), %eax
	jne	.LBB2_7
	cmpl	start_workers.last_cpu(%rip), %eax
	setne	%cl
.LBB2_7:
	movslq	12(%r12), %r8
	movb	%cl, 15(%rsp)
	testb	%cl, %cl
	movq	%rax, 72(%rsp)
	je	.LBB2_38
	movq	%r8, 104(%rsp)
	addq	$112, %r12
	movl	$128, %esi
	xorl	%edi, %edi
	movq	%r12, %rdx
	callq	sched_getaffinity@PLT
	testl	%eax, %eax
	jne	.LBB2_36
	callq	getpid@PLT
	leaq	320(%rsp), %rdx
	movl	$128, %esi
	movl	%eax, %edi
	callq	sched_getaffinity@PLT
	testl	%eax, %eax
	je	.LBB2_10
.LBB2_36:
	xorps	%xmm0, %xmm0
	movups	%xmm0, 112(%r12)
	movups	%xmm0, 96(%r12)
	movups	%xmm0, 80(%r12)
	movups	%xmm0, 64(%r12)
	movups	%xmm0, 48(%r12)
	movups	%xmm0, 32(%r12)
	movups	%xmm0, 16(%r12)
	movups	%xmm0, (%r12)
.LBB2_37:
	movq	pool(%rip), %rsi
	addq	$112, %rsi
	movl	$128, %edi
	callq	__sched_cpucount@PLT
	movl	%eax, start_workers.cores(%rip)
	movq	72(%rsp), %rax
	movl	%eax, start_workers.last_cpu(%rip)
	movq	pool(%rip), %rcx
	movl	%eax, 16(%rcx)
	movl	$1, 8(%rcx)
	movq	104(%rsp), %r8
.LBB2_38:
	testb	$1, may_exceed_cores(%rip)
	movl	start_workers.cores(%rip), %ecx
	movl	%ecx, %r15d
	cmovnel	%ebp, %r15d
	cmpl	%ecx, %ebp
	cmovlel	%ebp, %r15d
	testl	%ecx, %ecx
	cmovel	%ebp, %r15d
	movl	shares_cores(%rip), %ecx
	xorl	%edx, %edx
	cmpl	start_workers.cores(%rip), %r15d
	setg	%dl
	cmpl	%edx, %ecx
	je	.LBB2_40
	xchgl	%edx, shares_cores(%rip)
.LBB2_40:
	leal	-1(%r15), %ebp
	cmpl	%ebp, %r8d
	jge	.LBB2_46
	movq	%r8, %r12
	leaq	448(%rsp), %rbx
	movq	%rbx, %rdi
	callq	sigfillset@PLT
	leaq	192(%rsp), %rdx
	movl	$2, %edi
	movq	%rbx, %rsi
	callq	pthread_sigmask@PLT
	movq	pool(%rip), %rax
	cmpl	%ebp, 12(%rax)
	jge	.LBB2_45
	movq	%r12, %rcx
	shlq	$6, %rcx
	leaq	(%rax,%rcx), %rbx
	addq	$256, %rbx
	leaq	worker_main(%rip), %r14
	.p2align	4, 0x90
.LBB2_43:
	leaq	8(%rbx), %rdi
	xorl	%esi, %esi
	movq	%r14, %rdx
	movq	%rbx, %rcx
	callq	pthread_create@PLT
	testl	%eax, %eax
	jne	.LBB2_45
	movq	pool(%rip), %rax
	movl	12(%rax), %ecx
	incl	%ecx
	movl	%ecx, 12(%rax)
	addq	$64, %rbx
	cmpl	%ebp, %ecx
	jl	.LBB2_43
.LBB2_45:
	leaq	192(%rsp), %rsi
	movl	$2, %edi
	xorl	%edx, %edx
	callq	pthread_sigmask@PLT
	leaq	24(%rsp), %rbx
	movq	72(%rsp), %rax
	movq	%r12, %r8
.LBB2_46:
	cmpl	$0, start_workers.cores(%rip)
	movq	88(%rsp), %rsi
	movq	80(%rsp), %rdi
	je	.LBB2_55
	cmpb	$0, 15(%rsp)
	jne	.LBB2_49
	movq	pool(%rip), %rcx
	cmpl	%r8d, 12(%rcx)
	jle	.LBB2_55
.LBB2_49:
	movl	%r13d, %ebp
	movq	pool(%rip), %rcx
	movups	112(%rcx), %xmm0
	movups	128(%rcx), %xmm1
	movups	144(%rcx), %xmm2
	movups	160(%rcx), %xmm3
	movaps	%xmm0, 448(%rsp)
	movaps	%xmm1, 464(%rsp)
	movaps	%xmm2, 480(%rsp)
	movaps	%xmm3, 496(%rsp)
	movups	176(%rcx), %xmm0
	movaps	%xmm0, 512(%rsp)
	movups	192(%rcx), %xmm0
	movaps	%xmm0, 528(%rsp)
	movups	208(%rcx), %xmm0
	movaps	%xmm0, 544(%rsp)
	movups	224(%rcx), %xmm0
	movaps	%xmm0, 560(%rsp)
	cmpl	$1023, %eax
	ja	.LBB2_51
	movq	$-2, %rdx
	movl	%eax, %ecx
	rolq	%cl, %rdx
	shrl	$6, %eax
	andq	%rdx, 448(%rsp,%rax,8)
.LBB2_51:
	leaq	448(%rsp), %rbx
	movl	$128, %edi
	movq	%rbx, %rsi
	callq	__sched_cpucount@PLT
	movq	pool(%rip), %rcx
	cmpl	$0, 12(%rcx)
	jle	.LBB2_54
	movslq	%eax, %r14
	movl	$264, %r12d
	xorl	%r13d, %r13d
	.p2align	4, 0x90
.LBB2_53:
	leaq	112(%rcx), %rdx
	cmpq	%r14, %r13
	cmovlq	%rbx, %rdx
	movq	(%rcx,%r12), %rdi
	movl	$128, %esi
	callq	pthread_setaffinity_np@PLT
	incq	%r13
	movq	pool(%rip), %rcx
	movslq	12(%rcx), %rax
	addq	$64, %r12
	cmpq	%rax, %r13
	jl	.LBB2_53
.LBB2_54:
	movl	%ebp, %r13d
	leaq	24(%rsp), %rbx
	movq	88(%rsp), %rsi
	movq	80(%rsp), %rdi
.LBB2_55:
	movq	pool(%rip), %rax
	movl	12(%rax), %ecx
	leal	1(%rcx), %eax
	cmpl	%ecx, %r15d
	cmovlel	%r15d, %eax
.LBB2_56:
	movl	%eax, 32(%rsp)
	movq	%rdi, 40(%rsp)
	movq	%rsi, 48(%rsp)
	decl	%eax
	xorps	%xmm0, %xmm0
	movups	%xmm0, 56(%rsp)
	xchgl	%eax, 64(%rsp)
	cmpl	$2, 32(%rsp)
	jl	.LBB2_62
	movl	$256, %eax
	xorl	%ecx, %ecx
	.p2align	4, 0x90
.LBB2_58:
	movq	pool(%rip), %rdx
	movq	%rbx, %rsi
	xchgq	%rsi, (%rdx,%rax)
	incq	%rcx
	movslq	32(%rsp), %rdx
	leaq	-1(%rdx), %rsi
	addq	$64, %rax
	cmpq	%rsi, %rcx
	jl	.LBB2_58
	cmpl	$1, %edx
	jle	.LBB2_62
	movq	pool(%rip), %rax
	movl	4(%rax), %eax
	testl	%eax, %eax
	je	.LBB2_62
	movq	pool(%rip), %rdi
	addq	$24, %rdi
	callq	pthread_mutex_lock@PLT
	movq	pool(%rip), %rdi
	addq	$64, %rdi
	callq	pthread_cond_broadcast@PLT
	movq	pool(%rip), %rdi
	addq	$24, %rdi
	callq	pthread_mutex_unlock@PLT
.LBB2_62:
	movq	48(%rsp), %rdx
	leaq	24(%rsp), %rsi
	xorl	%edi, %edi
	callq	*40(%rsp)
	testl	%eax, %eax
	je	.LBB2_64
	movl	$1, %eax
	xchgl	%eax, 68(%rsp)
.LBB2_64:
	movl	64(%rsp), %eax
	testl	%eax, %eax
	je	.LBB2_65
	leaq	448(%rsp), %rsi
	movl	$1, %edi
	callq	clock_gettime@PLT
	imulq	$-1000000000, 448(%rsp), %r14
	subq	456(%rsp), %r14
	jmp	.LBB2_67
.LBB2_65:
	xorl	%r14d, %r14d
.LBB2_67:
	movl	64(%rsp), %eax
	testl	%eax, %eax
	je	.LBB2_74
	leaq	448(%rsp), %rbx
	jmp	.LBB2_69
	.p2align	4, 0x90
.LBB2_71:
	callq	sched_yield@PLT
.LBB2_73:
	movl	64(%rsp), %eax
	testl	%eax, %eax
	je	.LBB2_74
.LBB2_69:
	movl	shares_cores(%rip), %eax
	testl	%eax, %eax
	jne	.LBB2_71
	movl	$1, %edi
	movq	%rbx, %rsi
	callq	clock_gettime@PLT
	imulq	$1000000000, 448(%rsp), %rax
	movq	456(%rsp), %rcx
	addq	%r14, %rcx
	addq	%rax, %rcx
	cmpq	$300001, %rcx
	jge	.LBB2_71
	pause
	jmp	.LBB2_73
.LBB2_74:
	testb	%r13b, %r13b
	je	.LBB2_76
	movq	pool(%rip), %rax
	xorl	%ecx, %ecx
	xchgl	%ecx, (%rax)
.LBB2_76:
	movl	68(%rsp), %eax
	testl	%eax, %eax
	je	.LBB2_80
	movq	process(%rip), %rax
	movl	8(%rax), %edi
	callq	pthread_getspecific@PLT
	testq	%rax, %rax
	je	.LBB2_80
	.p2align	4, 0x90
.LBB2_78:
	movl	$0, 16(%rax)
	movq	(%rax), %rax
	testq	%rax, %rax
	jne	.LBB2_78
.LBB2_80:
	movl	68(%rsp), %eax
	testl	%eax, %eax
	je	.LBB2_81
	leaq	raise_memory_error.kind(%rip), %rdi
	leaq	raise_memory_error.nothing(%rip), %rdx
	leaq	448(%rsp), %rcx
	movq	%rdx, %rsi
	callq	TVMFFIErrorCreate@PLT
	testl	%eax, %eax
	jne	.LBB2_84
	movq	448(%rsp), %rdi
	callq	TVMFFIErrorSetRaised@PLT
	movq	448(%rsp), %rdi
	callq	TVMFFIObjectDecRef@PLT
.LBB2_84:
	movl	$-1, %eax
	jmp	.LBB2_85
.LBB2_81:
	xorl	%eax, %eax
.LBB2_85:
	addq	$4552, %rsp
	.cfi_def_cfa_offset 56
	popq	%rbx
	.cfi_def_cfa_offset 48
	popq	%r12
	.cfi_def_cfa_offset 40
	popq	%r13
	.cfi_def_cfa_offset 32
	popq	%r14
	.cfi_def_cfa_offset 24
	popq	%r15
	.cfi_def_cfa_offset 16
	popq	%rbp
	.cfi_def_cfa_offset 8
	retq
.LBB2_10:
	.cfi_def_cfa_offset 4608
	xorl	%eax, %eax
	.p2align	4, 0x90
.LBB2_11:
	movq	320(%rsp,%rax,8), %rcx
	orq	%rcx, (%r12,%rax,8)
	incq	%rax
	cmpq	$16, %rax
	jne	.LBB2_11
	leaq	.L.str(%rip), %rdi
	callq	getenv@PLT
	testq	%rax, %rax
	jne	.LBB2_16
	leaq	.L.str.1(%rip), %rdi
	callq	getenv@PLT
	testq	%rax, %rax
	jne	.LBB2_16
	leaq	.L.str.2(%rip), %rdi
	callq	getenv@PLT
	testq	%rax, %rax
	jne	.LBB2_16
	leaq	.L.str.3(%rip), %rdi
	callq	getenv@PLT
	testq	%rax, %rax
	je	.LBB2_37
.LBB2_16:
	movl	%r13d, 16(%rsp)
	xorps	%xmm0, %xmm0
	movaps	%xmm0, 160(%rsp)
	movaps	%xmm0, 144(%rsp)
	movaps	%xmm0, 128(%rsp)
	movaps	%xmm0, 112(%rsp)
	movq	$0, 176(%rsp)
	leaq	note_openmp(%rip), %rdi
	leaq	112(%rsp), %rsi
	callq	dl_iterate_phdr@PLT
	cmpl	$0, 176(%rsp)
	jle	.LBB2_35
	xorl	%ebx, %ebx
	movl	%ebp, 20(%rsp)
	jmp	.LBB2_18
	.p2align	4, 0x90
.LBB2_33:
	movq	%r13, %rdi
	callq	dlclose@PLT
	movl	20(%rsp), %ebp
.LBB2_34:
	incq	%rbx
	movslq	176(%rsp), %rax
	cmpq	%rax, %rbx
	jge	.LBB2_35
.LBB2_18:
	movq	112(%rsp,%rbx,8), %rdi
	movl	$5, %esi
	callq	dlopen@PLT
	testq	%rax, %rax
	je	.LBB2_34
	movq	%rax, %r13
	movq	%rax, %rdi
	leaq	.L.str.7(%rip), %rsi
	callq	dlsym@PLT
	movq	%rax, %rbp
	movq	%r13, %rdi
	leaq	.L.str.8(%rip), %rsi
	callq	dlsym@PLT
	movq	%rax, %r14
	movq	%r13, %rdi
	leaq	.L.str.9(%rip), %rsi
	callq	dlsym@PLT
	movq	%rax, %r15
	movq	%rbp, 96(%rsp)
	testq	%rbp, %rbp
	setne	%al
	testq	%r14, %r14
	setne	%cl
	andb	%al, %cl
	testq	%r15, %r15
	setne	%al
	andb	%cl, %al
	cmpb	$1, %al
	jne	.LBB2_33
	callq	*96(%rsp)
	testl	%eax, %eax
	jle	.LBB2_33
	xorl	%ebp, %ebp
	.p2align	4, 0x90
.LBB2_22:
	movl	%ebp, %edi
	callq	*%r14
	cmpl	$1024, %eax
	jg	.LBB2_33
	xorps	%xmm0, %xmm0
	movaps	%xmm0, 304(%rsp)
	movaps	%xmm0, 288(%rsp)
	movaps	%xmm0, 272(%rsp)
	movaps	%xmm0, 256(%rsp)
	movaps	%xmm0, 240(%rsp)
	movaps	%xmm0, 224(%rsp)
	movaps	%xmm0, 208(%rsp)
	movaps	%xmm0, 192(%rsp)
	movl	%ebp, %edi
	leaq	448(%rsp), %rsi
	callq	*%r15
	movl	%ebp, %edi
	callq	*%r14
	testl	%eax, %eax
	je	.LBB2_28
	cltq
	jmp	.LBB2_25
	.p2align	4, 0x90
.LBB2_27:
	decq	%rax
	je	.LBB2_28
.LBB2_25:
	movl	444(%rsp,%rax,4), %ecx
	cmpq	$1023, %rcx
	ja	.LBB2_27
	movl	$1, %edx
	shlq	%cl, %rdx
	shrl	$6, %ecx
	orq	%rdx, 192(%rsp,%rcx,8)
	jmp	.LBB2_27
	.p2align	4, 0x90
.LBB2_28:
	testl	%ebp, %ebp
	jne	.LBB2_30
	movl	$128, %edx
	leaq	192(%rsp), %rdi
	leaq	320(%rsp), %rsi
	callq	bcmp@PLT
	testl	%eax, %eax
	jne	.LBB2_33
.LBB2_30:
	xorl	%eax, %eax
	.p2align	4, 0x90
.LBB2_31:
	movq	192(%rsp,%rax,8), %rcx
	orq	%rcx, (%r12,%rax,8)
	incq	%rax
	cmpq	$16, %rax
	jne	.LBB2_31
	incl	%ebp
	callq	*96(%rsp)
	cmpl	%eax, %ebp
	jl	.LBB2_22
	jmp	.LBB2_33
.LBB2_35:
	movl	16(%rsp), %r13d
	leaq	24(%rsp), %rbx
	jmp	.LBB2_37
.Lfunc_end2:
	.size	launch_or_raise, .Lfunc_end2-launch_or_raise
	.cfi_endproc

	.p2align	4, 0x90
	.type	barrier,@function
barrier:
	.cfi_startproc
	pushq	%rbp
	.cfi_def_cfa_offset 16
	pushq	%r15
	.cfi_def_cfa_offset 24
	pushq	%r14
	.cfi_def_cfa_offset 32
	pushq	%rbx
	.cfi_def_cfa_offset 40
	subq	$24, %rsp
	.cfi_def_cfa_offset 64
	.cfi_offset %rbx, -40
	.cfi_offset %r14, -32
	.cfi_offset %r15, -24
	.cfi_offset %rbp, -16
	movq	(%rsi), %r14
	movl	36(%r14), %ebp
	movl	$1, %eax
	lock		xaddl	%eax, 32(%r14)
	incl	%eax
	cmpl	8(%rsi), %eax
	jne	.LBB3_2
	xorl	%eax, %eax
	xchgl	%eax, 32(%r14)
	lock		incl	36(%r14)
.LBB3_2:
	movl	36(%r14), %eax
	cmpl	%ebp, %eax
	jne	.LBB3_3
	leaq	8(%rsp), %rsi
	movl	$1, %edi
	callq	clock_gettime@PLT
	imulq	$-1000000000, 8(%rsp), %r15
	subq	16(%rsp), %r15
	jmp	.LBB3_5
.LBB3_3:
	xorl	%r15d, %r15d
.LBB3_5:
	movl	36(%r14), %eax
	cmpl	%ebp, %eax
	jne	.LBB3_13
	leaq	8(%rsp), %rbx
	jmp	.LBB3_7
	.p2align	4, 0x90
.LBB3_10:
	callq	sched_yield@PLT
.LBB3_12:
	movl	36(%r14), %eax
	cmpl	%ebp, %eax
	jne	.LBB3_13
.LBB3_7:
	movl	44(%r14), %eax
	testl	%eax, %eax
	jne	.LBB3_13
	movl	shares_cores(%rip), %eax
	testl	%eax, %eax
	jne	.LBB3_10
	movl	$1, %edi
	movq	%rbx, %rsi
	callq	clock_gettime@PLT
	imulq	$1000000000, 8(%rsp), %rax
	movq	16(%rsp), %rcx
	addq	%r15, %rcx
	addq	%rax, %rcx
	cmpq	$300001, %rcx
	jge	.LBB3_10
	pause
	jmp	.LBB3_12
.LBB3_13:
	xorl	%eax, %eax
	addq	$24, %rsp
	.cfi_def_cfa_offset 40
	popq	%rbx
	.cfi_def_cfa_offset 32
	popq	%r14
	.cfi_def_cfa_offset 24
	popq	%r15
	.cfi_def_cfa_offset 16
	popq	%rbp
	.cfi_def_cfa_offset 8
	retq
.Lfunc_end3:
	.size	barrier, .Lfunc_end3-barrier
	.cfi_endproc

	.p2align	4, 0x90
	.type	allocate_or_raise,@function
allocate_or_raise:
	.cfi_startproc
	pushq	%rbp
	.cfi_def_cfa_offset 16
	pushq	%r15
	.cfi_def_cfa_offset 24
	pushq	%r14
	.cfi_def_cfa_offset 32
	pushq	%r12
	.cfi_def_cfa_offset 40
	pushq	%rbx
	.cfi_def_cfa_offset 48
	subq	$16, %rsp
	.cfi_def_cfa_offset 64
	.cfi_offset %rbx, -48
	.cfi_offset %r12, -40
	.cfi_offset %r14, -32
	.cfi_offset %r15, -24
	.cfi_offset %rbp, -16
	movq	%rdx, %r15
	movq	process(%rip), %rax
	movl	8(%rax), %edi
	callq	pthread_getspecific@PLT
	movq	%rax, %r14
	testq	%rax, %rax
	sete	%bpl
	je	.LBB4_1
	cmpl	$0, 16(%r14)
	je	.LBB4_3
	.p2align	4, 0x90
.LBB4_7:
	movq	%r14, %r12
	movq	(%r14), %r14
	testq	%r14, %r14
	sete	%bpl
	je	.LBB4_8
	cmpl	$0, 16(%r14)
	jne	.LBB4_7
	jmp	.LBB4_4
.LBB4_1:
	xorl	%r12d, %r12d
	jmp	.LBB4_8
.LBB4_3:
	xorl	%r12d, %r12d
.LBB4_4:
	movq	%r14, %rbx
	cmpq	%r15, 8(%r14)
	jae	.LBB4_5
.LBB4_8:
	testq	%r15, %r15
	js	.LBB4_9
	addq	$63, %r15
	andq	$-64, %r15
	leaq	64(%r15), %rsi
	movl	$64, %edi
	callq	aligned_alloc@PLT
	testq	%rax, %rax
	je	.LBB4_13
	movq	%rax, %rbx
	testb	%bpl, %bpl
	je	.LBB4_18
	xorl	%eax, %eax
	jmp	.LBB4_19
.LBB4_9:
	movq	process(%rip), %rax
	movl	8(%rax), %edi
	callq	pthread_getspecific@PLT
	xorl	%ebx, %ebx
	.p2align	4, 0x90
.LBB4_11:
	testq	%rax, %rax
	je	.LBB4_26
	movl	$0, 16(%rax)
	movq	(%rax), %rax
	jmp	.LBB4_11
.LBB4_13:
	movq	process(%rip), %rax
	movl	8(%rax), %edi
	callq	pthread_getspecific@PLT
	xorl	%ebx, %ebx
	.p2align	4, 0x90
.LBB4_15:
	testq	%rax, %rax
	je	.LBB4_26
	movl	$0, 16(%rax)
	movq	(%rax), %rax
	jmp	.LBB4_15
.LBB4_18:
	movq	(%r14), %rax
.LBB4_19:
	movq	%rax, (%rbx)
	movq	%r15, 8(%rbx)
	xorps	%xmm0, %xmm0
	movaps	%xmm0, 16(%rbx)
	movaps	%xmm0, 32(%rbx)
	movaps	%xmm0, 48(%rbx)
	testq	%r12, %r12
	je	.LBB4_22
	movq	%rbx, (%r12)
.LBB4_21:
	movq	%r14, %rdi
	callq	free@PLT
.LBB4_5:
	movl	$1, 16(%rbx)
	addq	$64, %rbx
.LBB4_26:
	testq	%rbx, %rbx
	jne	.LBB4_29
	leaq	raise_memory_error.kind(%rip), %rdi
	leaq	raise_memory_error.nothing(%rip), %rdx
	leaq	8(%rsp), %rcx
	movq	%rdx, %rsi
	callq	TVMFFIErrorCreate@PLT
	testl	%eax, %eax
	jne	.LBB4_29
	movq	8(%rsp), %rdi
	callq	TVMFFIErrorSetRaised@PLT
	movq	8(%rsp), %rdi
	callq	TVMFFIObjectDecRef@PLT
.LBB4_29:
	movq	%rbx, %rax
	addq	$16, %rsp
	.cfi_def_cfa_offset 48
	popq	%rbx
	.cfi_def_cfa_offset 40
	popq	%r12
	.cfi_def_cfa_offset 32
	popq	%r14
	.cfi_def_cfa_offset 24
	popq	%r15
	.cfi_def_cfa_offset 16
	popq	%rbp
	.cfi_def_cfa_offset 8
	retq
.LBB4_22:
	.cfi_def_cfa_offset 64
	movq	process(%rip), %rax
	movl	8(%rax), %edi
	movq	%rbx, %rsi
	callq	pthread_setspecific@PLT
	testl	%eax, %eax
	je	.LBB4_21
	movq	%rbx, %rdi
	callq	free@PLT
	movq	process(%rip), %rax
	movl	8(%rax), %edi
	callq	pthread_getspecific@PLT
	xorl	%ebx, %ebx
	testq	%rax, %rax
	je	.LBB4_26
	.p2align	4, 0x90
.LBB4_24:
	movl	$0, 16(%rax)
	movq	(%rax), %rax
	testq	%rax, %rax
	jne	.LBB4_24
	jmp	.LBB4_26
.Lfunc_end4:
	.size	allocate_or_raise, .Lfunc_end4-allocate_or_raise
	.cfi_endproc

	.p2align	4, 0x90
	.type	release_scratch,@function
release_scratch:
	.cfi_startproc
	movl	$0, -48(%rdx)
	xorl	%eax, %eax
	retq
.Lfunc_end5:
	.size	release_scratch, .Lfunc_end5-release_scratch
	.cfi_endproc

	.p2align	4, 0x90
	.type	worker_main,@function
worker_main:
	.cfi_startproc
	pushq	%r15
	.cfi_def_cfa_offset 16
	pushq	%r14
	.cfi_def_cfa_offset 24
	pushq	%rbx
	.cfi_def_cfa_offset 32
	subq	$16, %rsp
	.cfi_def_cfa_offset 48
	.cfi_offset %rbx, -32
	.cfi_offset %r14, -24
	.cfi_offset %r15, -16
	movq	%rdi, %rbx
	movq	%rsp, %r14
	jmp	.LBB6_1
	.p2align	4, 0x90
.LBB6_15:
	lock		decl	40(%r15)
.LBB6_1:
	movl	$1, %edi
	movq	%r14, %rsi
	callq	clock_gettime@PLT
	imulq	$-1000000000, (%rsp), %r15
	subq	8(%rsp), %r15
	jmp	.LBB6_2
	.p2align	4, 0x90
.LBB6_6:
	callq	sched_yield@PLT
.LBB6_2:
	movq	(%rbx), %rax
	testq	%rax, %rax
	jne	.LBB6_8
	movl	$1, %edi
	movq	%r14, %rsi
	callq	clock_gettime@PLT
	imulq	$1000000000, (%rsp), %rax
	movq	8(%rsp), %rcx
	addq	%r15, %rcx
	addq	%rax, %rcx
	cmpq	$999999, %rcx
	jg	.LBB6_8
	movl	shares_cores(%rip), %eax
	testl	%eax, %eax
	jne	.LBB6_6
	movl	$1, %edi
	movq	%r14, %rsi
	callq	clock_gettime@PLT
	imulq	$1000000000, (%rsp), %rax
	movq	8(%rsp), %rcx
	addq	%r15, %rcx
	addq	%rax, %rcx
	cmpq	$300001, %rcx
	jge	.LBB6_6
	pause
	jmp	.LBB6_2
	.p2align	4, 0x90
.LBB6_8:
	movq	(%rbx), %rax
	testq	%rax, %rax
	jne	.LBB6_13
	movq	pool(%rip), %rdi
	addq	$24, %rdi
	callq	pthread_mutex_lock@PLT
	movq	pool(%rip), %rax
	lock		incl	4(%rax)
	.p2align	4, 0x90
.LBB6_11:
	movq	(%rbx), %rax
	testq	%rax, %rax
	jne	.LBB6_12
	movq	pool(%rip), %rsi
	leaq	64(%rsi), %rdi
	addq	$24, %rsi
	callq	pthread_cond_wait@PLT
	jmp	.LBB6_11
	.p2align	4, 0x90
.LBB6_12:
	movq	pool(%rip), %rax
	lock		decl	4(%rax)
	movq	pool(%rip), %rdi
	addq	$24, %rdi
	callq	pthread_mutex_unlock@PLT
.LBB6_13:
	xorl	%r15d, %r15d
	xchgq	%r15, (%rbx)
	movq	%rbx, %rdi
	subq	pool(%rip), %rdi
	addq	$-256, %rdi
	shrq	$6, %rdi
	incl	%edi
	movq	24(%r15), %rdx
	movq	%r15, %rsi
	callq	*16(%r15)
	testl	%eax, %eax
	je	.LBB6_15
	movl	$1, %eax
	xchgl	%eax, 44(%r15)
	jmp	.LBB6_15
.Lfunc_end6:
	.size	worker_main, .Lfunc_end6-worker_main
	.cfi_endproc

	.p2align	4, 0x90
	.type	note_openmp,@function
note_openmp:
	.cfi_startproc
	pushq	%r14
	.cfi_def_cfa_offset 16
	pushq	%rbx
	.cfi_def_cfa_offset 24
	pushq	%rax
	.cfi_def_cfa_offset 32
	.cfi_offset %rbx, -24
	.cfi_offset %r14, -16
	movq	%rdx, %rbx
	movq	8(%rdi), %r14
	leaq	.L.str.4(%rip), %rsi
	movq	%r14, %rdi
	callq	strstr@PLT
	testq	%rax, %rax
	jne	.LBB7_3
	leaq	.L.str.5(%rip), %rsi
	movq	%r14, %rdi
	callq	strstr@PLT
	testq	%rax, %rax
	jne	.LBB7_3
	leaq	.L.str.6(%rip), %rsi
	movq	%r14, %rdi
	callq	strstr@PLT
	testq	%rax, %rax
	je	.LBB7_4
.LBB7_3:
	movslq	64(%rbx), %rax
	leal	1(%rax), %ecx
	movl	%ecx, 64(%rbx)
	movq	%r14, (%rbx,%rax,8)
.LBB7_4:
	xorl	%eax, %eax
	cmpl	$8, 64(%rbx)
	sete	%al
	addq	$8, %rsp
	.cfi_def_cfa_offset 24
	popq	%rbx
	.cfi_def_cfa_offset 16
	popq	%r14
	.cfi_def_cfa_offset 8
	retq
.Lfunc_end7:
	.size	note_openmp, .Lfunc_end7-note_openmp
	.cfi_endproc

	.p2align	4, 0x90
	.type	set_up_process,@function
set_up_process:
	.cfi_startproc
	pushq	%rax
	.cfi_def_cfa_offset 16
	movq	process(%rip), %rdi
	addq	$8, %rdi
	leaq	free_scratch(%rip), %rsi
	callq	pthread_key_create@PLT
	xorl	%ecx, %ecx
	testl	%eax, %eax
	jne	.LBB8_2
	leaq	after_fork(%rip), %rdx
	xorl	%edi, %edi
	xorl	%esi, %esi
	xorl	%ecx, %ecx
	callq	__register_atfork@PLT
	xorl	%ecx, %ecx
	testl	%eax, %eax
	sete	%cl
.LBB8_2:
	movq	process(%rip), %rax
	movl	%ecx, 4(%rax)
	popq	%rax
	.cfi_def_cfa_offset 8
	retq
.Lfunc_end8:
	.size	set_up_process, .Lfunc_end8-set_up_process
	.cfi_endproc

	.p2align	4, 0x90
	.type	free_scratch,@function
free_scratch:
	.cfi_startproc
	testq	%rdi, %rdi
	je	.LBB9_4
	pushq	%rbx
	.cfi_def_cfa_offset 16
	.cfi_offset %rbx, -16
	.p2align	4, 0x90
.LBB9_2:
	movq	(%rdi), %rbx
	callq	free@PLT
	movq	%rbx, %rdi
	testq	%rbx, %rbx
	jne	.LBB9_2
	popq	%rbx
	.cfi_def_cfa_offset 8
	.cfi_restore %rbx
.LBB9_4:
	retq
.Lfunc_end9:
	.size	free_scratch, .Lfunc_end9-free_scratch
	.cfi_endproc

	.p2align	4, 0x90
	.type	after_fork,@function
after_fork:
	.cfi_startproc
	pushq	%rax
	.cfi_def_cfa_offset 16
	movq	pool(%rip), %rax
	cmpl	$0, 12(%rax)
	jle	.LBB10_3
	movl	$256, %ecx
	xorl	%edx, %edx
	.p2align	4, 0x90
.LBB10_2:
	xorl	%esi, %esi
	xchgq	%rsi, (%rax,%rcx)
	incq	%rdx
	movq	pool(%rip), %rax
	movslq	12(%rax), %rsi
	addq	$64, %rcx
	cmpq	%rsi, %rdx
	jl	.LBB10_2
.LBB10_3:
	xorl	%ecx, %ecx
	xorl	%edx, %edx
	xchgl	%edx, (%rax)
	movq	pool(%rip), %rax
	xchgl	%ecx, 4(%rax)
	movq	pool(%rip), %rdi
	movabsq	$-4294967296, %rax
	movq	%rax, 12(%rdi)
	addq	$24, %rdi
	xorl	%esi, %esi
	callq	pthread_mutex_init@PLT
	movq	pool(%rip), %rdi
	addq	$64, %rdi
	xorl	%esi, %esi
	popq	%rax
	.cfi_def_cfa_offset 8
	jmp	pthread_cond_init@PLT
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
	.long	4294967295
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
	.quad	.L.str.10
	.quad	11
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
	.quad	.L.str.11
	.quad	0
	.size	raise_memory_error.nothing, 16

	.type	.L.str.11,@object
	.section	.rodata.str1.1,"aMS",@progbits,1
.L.str.11:
	.zero	1
	.size	.L.str.11, 1

	.section	".note.GNU-stack","",@progbits
