; Do not edit. generate_ir.py made this from sources with the SHA-256 fa970ca86a9e5bb63c4cb15d79516131afafd4f609907a7056192482d9f1bfba.
; ModuleID = '-'
source_filename = "-"
target datalayout = "e-m:e-p270:32:32-p271:32:32-p272:64:64-i64:64-i128:128-f80:128-n8:16:32:64-S128"
target triple = "x86_64-unknown-linux-gnu"

%struct.Bytes = type { ptr, i64 }
%struct.cpu_set_t = type { [16 x i64] }
%struct.Libraries = type { [8 x ptr], i32 }
%struct.__sigset_t = type { [16 x i64] }
%struct.Team = type { %struct.Group, ptr, ptr, i32, i32, i32, i32 }
%struct.Group = type { ptr, i32 }
%struct.Worker = type { ptr, i64, [48 x i8] }
%struct.timespec = type { i64, i64 }

@may_exceed_cores = internal unnamed_addr global i1 false, align 4
@thread_limit = internal unnamed_addr global i32 0, align 4
@pool = internal unnamed_addr global ptr null, align 8
@start_workers.last_cpu = internal unnamed_addr global i32 -1, align 4
@start_workers.cores = internal unnamed_addr global i32 0, align 4
@.str = private unnamed_addr constant [14 x i8] c"OMP_PROC_BIND\00", align 1
@.str.1 = private unnamed_addr constant [11 x i8] c"OMP_PLACES\00", align 1
@.str.2 = private unnamed_addr constant [18 x i8] c"GOMP_CPU_AFFINITY\00", align 1
@.str.3 = private unnamed_addr constant [13 x i8] c"KMP_AFFINITY\00", align 1
@.str.4 = private unnamed_addr constant [8 x i8] c"libgomp\00", align 1
@.str.5 = private unnamed_addr constant [7 x i8] c"libomp\00", align 1
@.str.6 = private unnamed_addr constant [8 x i8] c"libiomp\00", align 1
@.str.7 = private unnamed_addr constant [19 x i8] c"omp_get_num_places\00", align 1
@.str.8 = private unnamed_addr constant [24 x i8] c"omp_get_place_num_procs\00", align 1
@.str.9 = private unnamed_addr constant [23 x i8] c"omp_get_place_proc_ids\00", align 1
@process = internal unnamed_addr global ptr null, align 8
@raise_memory_error.kind = internal constant %struct.Bytes { ptr @.str.10, i64 11 }, align 8
@.str.10 = private unnamed_addr constant [12 x i8] c"MemoryError\00", align 1
@raise_memory_error.nothing = internal constant %struct.Bytes { ptr @.str.11, i64 0 }, align 8
@.str.11 = private unnamed_addr constant [1 x i8] zeroinitializer, align 1

; Function Attrs: nounwind uwtable
define i32 @pthread_atfork(ptr noundef %0, ptr noundef %1, ptr noundef %2) local_unnamed_addr #0 {
  %4 = tail call i32 @__register_atfork(ptr noundef %0, ptr noundef %1, ptr noundef %2, ptr noundef null) #14
  ret i32 %4
}

declare i32 @__register_atfork(ptr noundef, ptr noundef, ptr noundef, ptr noundef) local_unnamed_addr #1

; Function Attrs: nounwind uwtable
define range(i32 -1, 1) i32 @__tvm_ffi_attach(ptr nocapture noundef readnone %0, ptr nocapture noundef readonly %1, i32 noundef %2, ptr nocapture noundef readnone %3) local_unnamed_addr #0 {
  %5 = alloca ptr, align 8
  %6 = getelementptr inbounds i8, ptr %1, i64 56
  %7 = load ptr, ptr %6, align 8, !tbaa !4
  store ptr @launch_or_raise, ptr %7, align 8, !tbaa !7
  %8 = getelementptr inbounds i8, ptr %7, i64 8
  store ptr @barrier, ptr %8, align 8, !tbaa !7
  %9 = getelementptr inbounds i8, ptr %7, i64 16
  store ptr @allocate_or_raise, ptr %9, align 8, !tbaa !7
  %10 = getelementptr inbounds i8, ptr %7, i64 24
  store ptr @release_scratch, ptr %10, align 8, !tbaa !7
  store i1 true, ptr @may_exceed_cores, align 4
  %11 = getelementptr inbounds i8, ptr %1, i64 8
  %12 = load ptr, ptr %11, align 8, !tbaa !4
  %13 = getelementptr inbounds i8, ptr %1, i64 24
  %14 = load ptr, ptr %13, align 8, !tbaa !4
  %15 = getelementptr inbounds i8, ptr %1, i64 40
  %16 = load i64, ptr %15, align 8, !tbaa !4
  %17 = trunc i64 %16 to i32
  store ptr %12, ptr @pool, align 8, !tbaa !7
  store ptr %14, ptr @process, align 8, !tbaa !7
  store atomic i32 %17, ptr @thread_limit seq_cst, align 4, !tbaa !4
  %18 = load ptr, ptr @process, align 8, !tbaa !7
  %19 = tail call i32 @pthread_once(ptr noundef %18, ptr noundef nonnull @set_up_process) #14
  %20 = load ptr, ptr @process, align 8, !tbaa !7
  %21 = getelementptr inbounds i8, ptr %20, i64 4
  %22 = load i32, ptr %21, align 4, !tbaa !9
  %23 = icmp eq i32 %22, 0
  br i1 %23, label %24, label %32

24:                                               ; preds = %4
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %5) #14
  %25 = call i32 @TVMFFIErrorCreate(ptr noundef nonnull @raise_memory_error.kind, ptr noundef nonnull @raise_memory_error.nothing, ptr noundef nonnull @raise_memory_error.nothing, ptr noundef nonnull %5) #14
  %26 = icmp eq i32 %25, 0
  br i1 %26, label %27, label %31

27:                                               ; preds = %24
  %28 = load ptr, ptr %5, align 8, !tbaa !7
  call void @TVMFFIErrorSetRaised(ptr noundef %28) #14
  %29 = load ptr, ptr %5, align 8, !tbaa !7
  %30 = call i32 @TVMFFIObjectDecRef(ptr noundef %29) #14
  br label %31

31:                                               ; preds = %24, %27
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %5) #14
  br label %32

32:                                               ; preds = %4, %31
  %33 = phi i32 [ -1, %31 ], [ 0, %4 ]
  ret i32 %33
}

; Function Attrs: mustprogress nocallback nofree nosync nounwind willreturn memory(argmem: readwrite)
declare void @llvm.lifetime.start.p0(i64 immarg, ptr nocapture) #2

; Function Attrs: nounwind uwtable
define internal range(i32 -1, 1) i32 @launch_or_raise(ptr noundef %0, ptr noundef %1, i32 %2) #0 {
  %4 = alloca ptr, align 8
  %5 = alloca %struct.cpu_set_t, align 8
  %6 = alloca [1024 x i32], align 16
  %7 = alloca %struct.cpu_set_t, align 8
  %8 = alloca %struct.cpu_set_t, align 8
  %9 = alloca %struct.Libraries, align 8
  %10 = alloca %struct.__sigset_t, align 8
  %11 = alloca %struct.__sigset_t, align 8
  %12 = alloca %struct.Team, align 8
  %13 = load atomic i32, ptr @thread_limit seq_cst, align 4, !tbaa !4
  %14 = icmp sgt i32 %13, 1
  br i1 %14, label %15, label %19

15:                                               ; preds = %3
  %16 = load ptr, ptr @pool, align 8, !tbaa !7
  %17 = atomicrmw xchg ptr %16, i32 1 seq_cst, align 64
  %18 = icmp eq i32 %17, 0
  br label %19

19:                                               ; preds = %15, %3
  %20 = phi i1 [ false, %3 ], [ %18, %15 ]
  call void @llvm.lifetime.start.p0(i64 48, ptr nonnull %12) #14
  store ptr %12, ptr %12, align 8, !tbaa !12
  %21 = getelementptr inbounds i8, ptr %12, i64 8
  br i1 %20, label %22, label %242

22:                                               ; preds = %19
  %23 = load atomic i32, ptr @thread_limit seq_cst, align 4, !tbaa !4
  %24 = call i32 @sched_getcpu() #14
  %25 = load ptr, ptr @pool, align 8, !tbaa !7
  %26 = getelementptr inbounds i8, ptr %25, i64 12
  %27 = load i32, ptr %26, align 4, !tbaa !14
  %28 = getelementptr inbounds i8, ptr %25, i64 8
  %29 = load i32, ptr %28, align 8, !tbaa !17
  %30 = icmp eq i32 %29, 0
  br i1 %30, label %38, label %31

31:                                               ; preds = %22
  %32 = getelementptr inbounds i8, ptr %25, i64 16
  %33 = load i32, ptr %32, align 16, !tbaa !18
  %34 = icmp eq i32 %24, %33
  br i1 %34, label %35, label %38

35:                                               ; preds = %31
  %36 = load i32, ptr @start_workers.last_cpu, align 4, !tbaa !19
  %37 = icmp ne i32 %24, %36
  br label %38

38:                                               ; preds = %35, %31, %22
  %39 = phi i1 [ true, %31 ], [ true, %22 ], [ %37, %35 ]
  br i1 %39, label %40, label %153

40:                                               ; preds = %38
  %41 = getelementptr inbounds i8, ptr %25, i64 112
  call void @llvm.lifetime.start.p0(i64 128, ptr nonnull %8) #14
  %42 = call i32 @sched_getaffinity(i32 noundef 0, i64 noundef 128, ptr noundef nonnull %41) #14
  %43 = icmp eq i32 %42, 0
  br i1 %43, label %44, label %48

44:                                               ; preds = %40
  %45 = call i32 @getpid() #14
  %46 = call i32 @sched_getaffinity(i32 noundef %45, i64 noundef 128, ptr noundef nonnull %8) #14
  %47 = icmp eq i32 %46, 0
  br i1 %47, label %49, label %48

48:                                               ; preds = %44, %40
  call void @llvm.memset.p0.i64(ptr noundef nonnull align 8 dereferenceable(128) %41, i8 0, i64 128, i1 false)
  br label %146

49:                                               ; preds = %44, %49
  %50 = phi i64 [ %56, %49 ], [ 0, %44 ]
  %51 = getelementptr inbounds i64, ptr %41, i64 %50
  %52 = load i64, ptr %51, align 8, !tbaa !20
  %53 = getelementptr inbounds i64, ptr %8, i64 %50
  %54 = load i64, ptr %53, align 8, !tbaa !20
  %55 = or i64 %54, %52
  store i64 %55, ptr %51, align 8, !tbaa !20
  %56 = add nuw nsw i64 %50, 1
  %57 = icmp eq i64 %56, 16
  br i1 %57, label %58, label %49, !llvm.loop !22

58:                                               ; preds = %49
  %59 = call ptr @getenv(ptr noundef nonnull @.str) #14
  %60 = icmp eq ptr %59, null
  br i1 %60, label %61, label %70

61:                                               ; preds = %58
  %62 = call ptr @getenv(ptr noundef nonnull @.str.1) #14
  %63 = icmp eq ptr %62, null
  br i1 %63, label %64, label %70

64:                                               ; preds = %61
  %65 = call ptr @getenv(ptr noundef nonnull @.str.2) #14
  %66 = icmp eq ptr %65, null
  br i1 %66, label %67, label %70

67:                                               ; preds = %64
  %68 = call ptr @getenv(ptr noundef nonnull @.str.3) #14
  %69 = icmp eq ptr %68, null
  br i1 %69, label %146, label %70

70:                                               ; preds = %67, %64, %61, %58
  call void @llvm.lifetime.start.p0(i64 72, ptr nonnull %9) #14
  call void @llvm.memset.p0.i64(ptr noundef nonnull align 8 dereferenceable(72) %9, i8 0, i64 72, i1 false)
  %71 = call i32 @dl_iterate_phdr(ptr noundef nonnull @note_openmp, ptr noundef nonnull %9) #14
  %72 = getelementptr inbounds i8, ptr %9, i64 64
  %73 = load i32, ptr %72, align 8, !tbaa !25
  %74 = icmp sgt i32 %73, 0
  br i1 %74, label %76, label %75

75:                                               ; preds = %141, %70
  call void @llvm.lifetime.end.p0(i64 72, ptr nonnull %9) #14
  br label %146

76:                                               ; preds = %70, %141
  %77 = phi i64 [ %142, %141 ], [ 0, %70 ]
  %78 = getelementptr inbounds [8 x ptr], ptr %9, i64 0, i64 %77
  %79 = load ptr, ptr %78, align 8, !tbaa !7
  %80 = call ptr @dlopen(ptr noundef %79, i32 noundef 5) #14
  %81 = icmp eq ptr %80, null
  br i1 %81, label %141, label %82

82:                                               ; preds = %76
  %83 = call ptr @dlsym(ptr noundef nonnull %80, ptr noundef nonnull @.str.7) #14
  %84 = call ptr @dlsym(ptr noundef nonnull %80, ptr noundef nonnull @.str.8) #14
  %85 = call ptr @dlsym(ptr noundef nonnull %80, ptr noundef nonnull @.str.9) #14
  %86 = icmp ne ptr %83, null
  %87 = icmp ne ptr %84, null
  %88 = select i1 %86, i1 %87, i1 false
  %89 = icmp ne ptr %85, null
  %90 = select i1 %88, i1 %89, i1 false
  br i1 %90, label %91, label %139

91:                                               ; preds = %82
  %92 = call i32 %83() #14
  %93 = icmp sgt i32 %92, 0
  br i1 %93, label %94, label %139

94:                                               ; preds = %91, %134
  %95 = phi i32 [ %135, %134 ], [ 0, %91 ]
  %96 = call i32 %84(i32 noundef %95) #14
  %97 = icmp slt i32 %96, 1025
  br i1 %97, label %98, label %139

98:                                               ; preds = %94
  call void @llvm.lifetime.start.p0(i64 4096, ptr nonnull %6) #14
  call void @llvm.lifetime.start.p0(i64 128, ptr nonnull %7) #14
  call void @llvm.memset.p0.i64(ptr noundef nonnull align 8 dereferenceable(128) %7, i8 0, i64 128, i1 false)
  call void %85(i32 noundef %95, ptr noundef nonnull %6) #14
  %99 = call i32 %84(i32 noundef %95) #14
  %100 = icmp eq i32 %99, 0
  br i1 %100, label %103, label %101

101:                                              ; preds = %98
  %102 = sext i32 %99 to i64
  br label %105

103:                                              ; preds = %119, %98
  %104 = icmp eq i32 %95, 0
  br i1 %104, label %121, label %124

105:                                              ; preds = %119, %101
  %106 = phi i64 [ %102, %101 ], [ %107, %119 ]
  %107 = add nsw i64 %106, -1
  %108 = getelementptr inbounds [1024 x i32], ptr %6, i64 0, i64 %107
  %109 = load i32, ptr %108, align 4, !tbaa !19
  %110 = icmp ult i32 %109, 1024
  br i1 %110, label %111, label %119

111:                                              ; preds = %105
  %112 = zext nneg i32 %109 to i64
  %113 = and i64 %112, 63
  %114 = shl nuw i64 1, %113
  %115 = lshr i64 %112, 6
  %116 = getelementptr inbounds i64, ptr %7, i64 %115
  %117 = load i64, ptr %116, align 8, !tbaa !20
  %118 = or i64 %117, %114
  store i64 %118, ptr %116, align 8, !tbaa !20
  br label %119

119:                                              ; preds = %111, %105
  %120 = icmp eq i64 %107, 0
  br i1 %120, label %103, label %105, !llvm.loop !27

121:                                              ; preds = %103
  %122 = call i32 @bcmp(ptr noundef nonnull dereferenceable(128) %7, ptr noundef nonnull readonly dereferenceable(128) %8, i64 128)
  %123 = icmp eq i32 %122, 0
  br i1 %123, label %124, label %138

124:                                              ; preds = %121, %103
  br label %125

125:                                              ; preds = %124, %125
  %126 = phi i64 [ %132, %125 ], [ 0, %124 ]
  %127 = getelementptr inbounds i64, ptr %41, i64 %126
  %128 = load i64, ptr %127, align 8, !tbaa !20
  %129 = getelementptr inbounds i64, ptr %7, i64 %126
  %130 = load i64, ptr %129, align 8, !tbaa !20
  %131 = or i64 %130, %128
  store i64 %131, ptr %127, align 8, !tbaa !20
  %132 = add nuw nsw i64 %126, 1
  %133 = icmp eq i64 %132, 16
  br i1 %133, label %134, label %125, !llvm.loop !28

134:                                              ; preds = %125
  call void @llvm.lifetime.end.p0(i64 128, ptr nonnull %7) #14
  call void @llvm.lifetime.end.p0(i64 4096, ptr nonnull %6) #14
  %135 = add nuw nsw i32 %95, 1
  %136 = call i32 %83() #14
  %137 = icmp slt i32 %135, %136
  br i1 %137, label %94, label %139, !llvm.loop !29

138:                                              ; preds = %121
  call void @llvm.lifetime.end.p0(i64 128, ptr nonnull %7) #14
  call void @llvm.lifetime.end.p0(i64 4096, ptr nonnull %6) #14
  br label %139

139:                                              ; preds = %134, %94, %138, %91, %82
  %140 = call i32 @dlclose(ptr noundef nonnull %80) #14
  br label %141

141:                                              ; preds = %139, %76
  %142 = add nuw nsw i64 %77, 1
  %143 = load i32, ptr %72, align 8, !tbaa !25
  %144 = sext i32 %143 to i64
  %145 = icmp slt i64 %142, %144
  br i1 %145, label %76, label %75, !llvm.loop !30

146:                                              ; preds = %75, %67, %48
  call void @llvm.lifetime.end.p0(i64 128, ptr nonnull %8) #14
  %147 = load ptr, ptr @pool, align 8, !tbaa !7
  %148 = getelementptr inbounds i8, ptr %147, i64 112
  %149 = call i32 @__sched_cpucount(i64 noundef 128, ptr noundef nonnull %148) #14
  store i32 %149, ptr @start_workers.cores, align 4, !tbaa !19
  store i32 %24, ptr @start_workers.last_cpu, align 4, !tbaa !19
  %150 = load ptr, ptr @pool, align 8, !tbaa !7
  %151 = getelementptr inbounds i8, ptr %150, i64 16
  store i32 %24, ptr %151, align 16, !tbaa !18
  %152 = getelementptr inbounds i8, ptr %150, i64 8
  store i32 1, ptr %152, align 8, !tbaa !17
  br label %153

153:                                              ; preds = %146, %38
  %154 = load i32, ptr @start_workers.cores, align 4, !tbaa !19
  %155 = icmp eq i32 %154, 0
  %156 = icmp sle i32 %23, %154
  %157 = load i1, ptr @may_exceed_cores, align 4
  %158 = select i1 %155, i1 true, i1 %156
  %159 = select i1 %158, i1 true, i1 %157
  %160 = select i1 %159, i32 %23, i32 %154
  %161 = add nsw i32 %160, -1
  %162 = icmp slt i32 %27, %161
  br i1 %162, label %163, label %188

163:                                              ; preds = %153
  call void @llvm.lifetime.start.p0(i64 128, ptr nonnull %10) #14
  call void @llvm.lifetime.start.p0(i64 128, ptr nonnull %11) #14
  %164 = call i32 @sigfillset(ptr noundef nonnull %10) #14
  %165 = call i32 @pthread_sigmask(i32 noundef 2, ptr noundef nonnull %10, ptr noundef nonnull %11) #14
  %166 = load ptr, ptr @pool, align 8, !tbaa !7
  %167 = getelementptr inbounds i8, ptr %166, i64 12
  %168 = load i32, ptr %167, align 4, !tbaa !14
  %169 = icmp slt i32 %168, %161
  br i1 %169, label %170, label %186

170:                                              ; preds = %163
  %171 = getelementptr inbounds i8, ptr %166, i64 256
  %172 = sext i32 %27 to i64
  %173 = getelementptr inbounds %struct.Worker, ptr %171, i64 %172
  br label %174

174:                                              ; preds = %179, %170
  %175 = phi ptr [ %184, %179 ], [ %173, %170 ]
  %176 = getelementptr inbounds i8, ptr %175, i64 8
  %177 = call i32 @pthread_create(ptr noundef nonnull %176, ptr noundef null, ptr noundef nonnull @worker_main, ptr noundef %175) #14
  %178 = icmp eq i32 %177, 0
  br i1 %178, label %179, label %186

179:                                              ; preds = %174
  %180 = load ptr, ptr @pool, align 8, !tbaa !7
  %181 = getelementptr inbounds i8, ptr %180, i64 12
  %182 = load i32, ptr %181, align 4, !tbaa !14
  %183 = add nsw i32 %182, 1
  store i32 %183, ptr %181, align 4, !tbaa !14
  %184 = getelementptr inbounds i8, ptr %175, i64 64
  %185 = icmp slt i32 %183, %161
  br i1 %185, label %174, label %186, !llvm.loop !31

186:                                              ; preds = %179, %174, %163
  %187 = call i32 @pthread_sigmask(i32 noundef 2, ptr noundef nonnull %11, ptr noundef null) #14
  call void @llvm.lifetime.end.p0(i64 128, ptr nonnull %11) #14
  call void @llvm.lifetime.end.p0(i64 128, ptr nonnull %10) #14
  br label %188

188:                                              ; preds = %186, %153
  %189 = load i32, ptr @start_workers.cores, align 4, !tbaa !19
  %190 = icmp eq i32 %189, 0
  br i1 %190, label %235, label %191

191:                                              ; preds = %188
  br i1 %39, label %197, label %192

192:                                              ; preds = %191
  %193 = load ptr, ptr @pool, align 8, !tbaa !7
  %194 = getelementptr inbounds i8, ptr %193, i64 12
  %195 = load i32, ptr %194, align 4, !tbaa !14
  %196 = icmp sgt i32 %195, %27
  br i1 %196, label %197, label %235

197:                                              ; preds = %192, %191
  call void @llvm.lifetime.start.p0(i64 128, ptr nonnull %5) #14
  %198 = load ptr, ptr @pool, align 8, !tbaa !7
  %199 = getelementptr inbounds i8, ptr %198, i64 112
  call void @llvm.memcpy.p0.p0.i64(ptr noundef nonnull align 8 dereferenceable(128) %5, ptr noundef nonnull align 16 dereferenceable(128) %199, i64 128, i1 false), !tbaa.struct !32
  %200 = icmp ult i32 %24, 1024
  br i1 %200, label %201, label %210

201:                                              ; preds = %197
  %202 = zext nneg i32 %24 to i64
  %203 = and i64 %202, 63
  %204 = shl nuw i64 1, %203
  %205 = xor i64 %204, -1
  %206 = lshr i64 %202, 6
  %207 = getelementptr inbounds i64, ptr %5, i64 %206
  %208 = load i64, ptr %207, align 8, !tbaa !20
  %209 = and i64 %208, %205
  store i64 %209, ptr %207, align 8, !tbaa !20
  br label %210

210:                                              ; preds = %201, %197
  %211 = call i32 @__sched_cpucount(i64 noundef 128, ptr noundef nonnull %5) #14
  %212 = load ptr, ptr @pool, align 8
  %213 = getelementptr inbounds i8, ptr %212, i64 12
  %214 = load i32, ptr %213, align 4, !tbaa !14
  %215 = icmp sgt i32 %214, 0
  br i1 %215, label %216, label %234

216:                                              ; preds = %210
  %217 = sext i32 %211 to i64
  br label %218

218:                                              ; preds = %218, %216
  %219 = phi i64 [ 0, %216 ], [ %228, %218 ]
  %220 = phi ptr [ %212, %216 ], [ %229, %218 ]
  %221 = icmp slt i64 %219, %217
  %222 = getelementptr inbounds i8, ptr %220, i64 112
  %223 = select i1 %221, ptr %5, ptr %222
  %224 = getelementptr inbounds i8, ptr %220, i64 256
  %225 = getelementptr inbounds [1024 x %struct.Worker], ptr %224, i64 0, i64 %219, i32 1
  %226 = load i64, ptr %225, align 8, !tbaa !33
  %227 = call i32 @pthread_setaffinity_np(i64 noundef %226, i64 noundef 128, ptr noundef nonnull %223) #14
  %228 = add nuw nsw i64 %219, 1
  %229 = load ptr, ptr @pool, align 8
  %230 = getelementptr inbounds i8, ptr %229, i64 12
  %231 = load i32, ptr %230, align 4, !tbaa !14
  %232 = sext i32 %231 to i64
  %233 = icmp slt i64 %228, %232
  br i1 %233, label %218, label %234, !llvm.loop !35

234:                                              ; preds = %218, %210
  call void @llvm.lifetime.end.p0(i64 128, ptr nonnull %5) #14
  br label %235

235:                                              ; preds = %234, %192, %188
  %236 = load ptr, ptr @pool, align 8, !tbaa !7
  %237 = getelementptr inbounds i8, ptr %236, i64 12
  %238 = load i32, ptr %237, align 4, !tbaa !14
  %239 = icmp sgt i32 %160, %238
  %240 = add nsw i32 %238, 1
  %241 = select i1 %239, i32 %240, i32 %160
  br label %242

242:                                              ; preds = %235, %19
  %243 = phi i32 [ %241, %235 ], [ 1, %19 ]
  store i32 %243, ptr %21, align 8, !tbaa !36
  %244 = getelementptr inbounds i8, ptr %12, i64 16
  store ptr %0, ptr %244, align 8, !tbaa !37
  %245 = getelementptr inbounds i8, ptr %12, i64 24
  store ptr %1, ptr %245, align 8, !tbaa !39
  %246 = getelementptr inbounds i8, ptr %12, i64 32
  %247 = getelementptr inbounds i8, ptr %12, i64 40
  %248 = getelementptr inbounds i8, ptr %12, i64 44
  %249 = add nsw i32 %243, -1
  call void @llvm.memset.p0.i64(ptr noundef nonnull align 8 dereferenceable(16) %246, i8 0, i64 16, i1 false)
  store atomic i32 %249, ptr %247 seq_cst, align 8, !tbaa !40
  %250 = load i32, ptr %21, align 8, !tbaa !41
  %251 = icmp sgt i32 %250, 1
  br i1 %251, label %254, label %279

252:                                              ; preds = %254
  %253 = icmp sgt i32 %260, 1
  br i1 %253, label %264, label %279

254:                                              ; preds = %242, %254
  %255 = phi i64 [ %259, %254 ], [ 0, %242 ]
  %256 = load ptr, ptr @pool, align 8, !tbaa !7
  %257 = getelementptr inbounds i8, ptr %256, i64 256
  %258 = getelementptr inbounds [1024 x %struct.Worker], ptr %257, i64 0, i64 %255
  store atomic ptr %12, ptr %258 seq_cst, align 8, !tbaa !42
  %259 = add nuw nsw i64 %255, 1
  %260 = load i32, ptr %21, align 8, !tbaa !41
  %261 = add nsw i32 %260, -1
  %262 = sext i32 %261 to i64
  %263 = icmp slt i64 %259, %262
  br i1 %263, label %254, label %252, !llvm.loop !43

264:                                              ; preds = %252
  %265 = load ptr, ptr @pool, align 8, !tbaa !7
  %266 = getelementptr inbounds i8, ptr %265, i64 4
  %267 = load atomic i32, ptr %266 seq_cst, align 4, !tbaa !44
  %268 = icmp eq i32 %267, 0
  br i1 %268, label %279, label %269

269:                                              ; preds = %264
  %270 = load ptr, ptr @pool, align 8, !tbaa !7
  %271 = getelementptr inbounds i8, ptr %270, i64 24
  %272 = call i32 @pthread_mutex_lock(ptr noundef nonnull %271) #14
  %273 = load ptr, ptr @pool, align 8, !tbaa !7
  %274 = getelementptr inbounds i8, ptr %273, i64 64
  %275 = call i32 @pthread_cond_broadcast(ptr noundef nonnull %274) #14
  %276 = load ptr, ptr @pool, align 8, !tbaa !7
  %277 = getelementptr inbounds i8, ptr %276, i64 24
  %278 = call i32 @pthread_mutex_unlock(ptr noundef nonnull %277) #14
  br label %279

279:                                              ; preds = %269, %264, %252, %242
  %280 = load ptr, ptr %244, align 8, !tbaa !37
  %281 = load ptr, ptr %245, align 8, !tbaa !39
  %282 = call i32 %280(i32 noundef 0, ptr noundef nonnull %12, ptr noundef %281) #14
  %283 = icmp eq i32 %282, 0
  br i1 %283, label %285, label %284

284:                                              ; preds = %279
  store atomic i32 1, ptr %248 seq_cst, align 4, !tbaa !45
  br label %285

285:                                              ; preds = %284, %279
  %286 = load atomic i32, ptr %247 seq_cst, align 8, !tbaa !40
  %287 = icmp eq i32 %286, 0
  br i1 %287, label %292, label %288

288:                                              ; preds = %285, %288
  %289 = call i32 @sched_yield() #14
  %290 = load atomic i32, ptr %247 seq_cst, align 8, !tbaa !40
  %291 = icmp eq i32 %290, 0
  br i1 %291, label %292, label %288, !llvm.loop !46

292:                                              ; preds = %288, %285
  br i1 %20, label %293, label %295

293:                                              ; preds = %292
  %294 = load ptr, ptr @pool, align 8, !tbaa !7
  store atomic i32 0, ptr %294 seq_cst, align 4, !tbaa !47
  br label %295

295:                                              ; preds = %293, %292
  %296 = load atomic i32, ptr %248 seq_cst, align 4, !tbaa !45
  %297 = icmp eq i32 %296, 0
  br i1 %297, label %309, label %298

298:                                              ; preds = %295
  %299 = load ptr, ptr @process, align 8, !tbaa !7
  %300 = getelementptr inbounds i8, ptr %299, i64 8
  %301 = load i32, ptr %300, align 4, !tbaa !48
  %302 = call ptr @pthread_getspecific(i32 noundef %301) #14
  %303 = icmp eq ptr %302, null
  br i1 %303, label %309, label %304

304:                                              ; preds = %298, %304
  %305 = phi ptr [ %307, %304 ], [ %302, %298 ]
  %306 = getelementptr inbounds i8, ptr %305, i64 16
  store i32 0, ptr %306, align 16, !tbaa !49
  %307 = load ptr, ptr %305, align 64, !tbaa !51
  %308 = icmp eq ptr %307, null
  br i1 %308, label %309, label %304, !llvm.loop !52

309:                                              ; preds = %304, %295, %298
  %310 = load atomic i32, ptr %248 seq_cst, align 4, !tbaa !45
  call void @llvm.lifetime.end.p0(i64 48, ptr nonnull %12) #14
  %311 = icmp eq i32 %310, 0
  br i1 %311, label %320, label %312

312:                                              ; preds = %309
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %4) #14
  %313 = call i32 @TVMFFIErrorCreate(ptr noundef nonnull @raise_memory_error.kind, ptr noundef nonnull @raise_memory_error.nothing, ptr noundef nonnull @raise_memory_error.nothing, ptr noundef nonnull %4) #14
  %314 = icmp eq i32 %313, 0
  br i1 %314, label %315, label %319

315:                                              ; preds = %312
  %316 = load ptr, ptr %4, align 8, !tbaa !7
  call void @TVMFFIErrorSetRaised(ptr noundef %316) #14
  %317 = load ptr, ptr %4, align 8, !tbaa !7
  %318 = call i32 @TVMFFIObjectDecRef(ptr noundef %317) #14
  br label %319

319:                                              ; preds = %312, %315
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %4) #14
  br label %320

320:                                              ; preds = %309, %319
  %321 = phi i32 [ -1, %319 ], [ 0, %309 ]
  ret i32 %321
}

; Function Attrs: nounwind uwtable
define internal noundef i32 @barrier(i32 %0, ptr nocapture noundef readonly %1) #0 {
  %3 = load ptr, ptr %1, align 8, !tbaa !12
  %4 = getelementptr inbounds i8, ptr %3, i64 36
  %5 = load atomic i32, ptr %4 seq_cst, align 4, !tbaa !53
  %6 = getelementptr inbounds i8, ptr %3, i64 32
  %7 = atomicrmw add ptr %6, i32 1 seq_cst, align 8
  %8 = add i32 %7, 1
  %9 = getelementptr inbounds i8, ptr %1, i64 8
  %10 = load i32, ptr %9, align 8, !tbaa !36
  %11 = icmp eq i32 %8, %10
  br i1 %11, label %12, label %14

12:                                               ; preds = %2
  store atomic i32 0, ptr %6 seq_cst, align 4, !tbaa !54
  %13 = atomicrmw add ptr %4, i32 1 seq_cst, align 4
  br label %14

14:                                               ; preds = %12, %2
  %15 = getelementptr inbounds i8, ptr %3, i64 44
  %16 = load atomic i32, ptr %4 seq_cst, align 4, !tbaa !53
  %17 = icmp eq i32 %16, %5
  br i1 %17, label %18, label %25

18:                                               ; preds = %14, %21
  %19 = load atomic i32, ptr %15 seq_cst, align 4, !tbaa !45
  %20 = icmp eq i32 %19, 0
  br i1 %20, label %21, label %25

21:                                               ; preds = %18
  %22 = tail call i32 @sched_yield() #14
  %23 = load atomic i32, ptr %4 seq_cst, align 4, !tbaa !53
  %24 = icmp eq i32 %23, %5
  br i1 %24, label %18, label %25, !llvm.loop !55

25:                                               ; preds = %18, %21, %14
  ret i32 0
}

; Function Attrs: nounwind uwtable
define internal ptr @allocate_or_raise(i32 %0, i32 %1, i64 noundef %2, i32 %3, i32 %4) #0 {
  %6 = alloca ptr, align 8
  %7 = load ptr, ptr @process, align 8, !tbaa !7
  %8 = getelementptr inbounds i8, ptr %7, i64 8
  %9 = load i32, ptr %8, align 4, !tbaa !48
  %10 = tail call ptr @pthread_getspecific(i32 noundef %9) #14
  %11 = icmp eq ptr %10, null
  br i1 %11, label %31, label %12

12:                                               ; preds = %5
  %13 = getelementptr inbounds i8, ptr %10, i64 16
  %14 = load i32, ptr %13, align 16, !tbaa !49
  %15 = icmp eq i32 %14, 0
  br i1 %15, label %24, label %20

16:                                               ; preds = %20
  %17 = getelementptr inbounds i8, ptr %22, i64 16
  %18 = load i32, ptr %17, align 16, !tbaa !49
  %19 = icmp eq i32 %18, 0
  br i1 %19, label %24, label %20, !llvm.loop !56

20:                                               ; preds = %12, %16
  %21 = phi ptr [ %22, %16 ], [ %10, %12 ]
  %22 = load ptr, ptr %21, align 64, !tbaa !51
  %23 = icmp eq ptr %22, null
  br i1 %23, label %31, label %16, !llvm.loop !56

24:                                               ; preds = %16, %12
  %25 = phi i1 [ %11, %12 ], [ %23, %16 ]
  %26 = phi ptr [ %10, %12 ], [ %22, %16 ]
  %27 = phi ptr [ null, %12 ], [ %21, %16 ]
  %28 = getelementptr inbounds i8, ptr %26, i64 8
  %29 = load i64, ptr %28, align 8, !tbaa !57
  %30 = icmp ult i64 %29, %2
  br i1 %30, label %31, label %91

31:                                               ; preds = %20, %24, %5
  %32 = phi ptr [ %27, %24 ], [ null, %5 ], [ %21, %20 ]
  %33 = phi ptr [ %26, %24 ], [ %10, %5 ], [ %22, %20 ]
  %34 = phi i1 [ %25, %24 ], [ %11, %5 ], [ %23, %20 ]
  %35 = icmp slt i64 %2, 0
  br i1 %35, label %36, label %47

36:                                               ; preds = %31
  %37 = load ptr, ptr @process, align 8, !tbaa !7
  %38 = getelementptr inbounds i8, ptr %37, i64 8
  %39 = load i32, ptr %38, align 4, !tbaa !48
  %40 = tail call ptr @pthread_getspecific(i32 noundef %39) #14
  %41 = icmp eq ptr %40, null
  br i1 %41, label %95, label %42

42:                                               ; preds = %36, %42
  %43 = phi ptr [ %45, %42 ], [ %40, %36 ]
  %44 = getelementptr inbounds i8, ptr %43, i64 16
  store i32 0, ptr %44, align 16, !tbaa !49
  %45 = load ptr, ptr %43, align 64, !tbaa !51
  %46 = icmp eq ptr %45, null
  br i1 %46, label %95, label %42, !llvm.loop !52

47:                                               ; preds = %31
  %48 = add nuw i64 %2, 63
  %49 = and i64 %48, -64
  %50 = add nuw i64 %49, 64
  %51 = tail call noalias align 64 ptr @aligned_alloc(i64 noundef 64, i64 noundef %50) #15
  %52 = icmp eq ptr %51, null
  br i1 %52, label %53, label %64

53:                                               ; preds = %47
  %54 = load ptr, ptr @process, align 8, !tbaa !7
  %55 = getelementptr inbounds i8, ptr %54, i64 8
  %56 = load i32, ptr %55, align 4, !tbaa !48
  %57 = tail call ptr @pthread_getspecific(i32 noundef %56) #14
  %58 = icmp eq ptr %57, null
  br i1 %58, label %95, label %59

59:                                               ; preds = %53, %59
  %60 = phi ptr [ %62, %59 ], [ %57, %53 ]
  %61 = getelementptr inbounds i8, ptr %60, i64 16
  store i32 0, ptr %61, align 16, !tbaa !49
  %62 = load ptr, ptr %60, align 64, !tbaa !51
  %63 = icmp eq ptr %62, null
  br i1 %63, label %95, label %59, !llvm.loop !52

64:                                               ; preds = %47
  br i1 %34, label %67, label %65

65:                                               ; preds = %64
  %66 = load ptr, ptr %33, align 64, !tbaa !51
  br label %67

67:                                               ; preds = %65, %64
  %68 = phi ptr [ %66, %65 ], [ null, %64 ]
  store ptr %68, ptr %51, align 64, !tbaa !7
  %69 = getelementptr inbounds i8, ptr %51, i64 8
  store i64 %49, ptr %69, align 8, !tbaa !20
  %70 = getelementptr inbounds i8, ptr %51, i64 16
  tail call void @llvm.memset.p0.i64(ptr noundef nonnull align 16 dereferenceable(48) %70, i8 0, i64 48, i1 false)
  %71 = icmp eq ptr %32, null
  br i1 %71, label %73, label %72

72:                                               ; preds = %67
  store ptr %51, ptr %32, align 64, !tbaa !51
  br label %90

73:                                               ; preds = %67
  %74 = load ptr, ptr @process, align 8, !tbaa !7
  %75 = getelementptr inbounds i8, ptr %74, i64 8
  %76 = load i32, ptr %75, align 4, !tbaa !48
  %77 = tail call i32 @pthread_setspecific(i32 noundef %76, ptr noundef nonnull %51) #14
  %78 = icmp eq i32 %77, 0
  br i1 %78, label %90, label %79

79:                                               ; preds = %73
  tail call void @free(ptr noundef %51) #14
  %80 = load ptr, ptr @process, align 8, !tbaa !7
  %81 = getelementptr inbounds i8, ptr %80, i64 8
  %82 = load i32, ptr %81, align 4, !tbaa !48
  %83 = tail call ptr @pthread_getspecific(i32 noundef %82) #14
  %84 = icmp eq ptr %83, null
  br i1 %84, label %95, label %85

85:                                               ; preds = %79, %85
  %86 = phi ptr [ %88, %85 ], [ %83, %79 ]
  %87 = getelementptr inbounds i8, ptr %86, i64 16
  store i32 0, ptr %87, align 16, !tbaa !49
  %88 = load ptr, ptr %86, align 64, !tbaa !51
  %89 = icmp eq ptr %88, null
  br i1 %89, label %95, label %85, !llvm.loop !52

90:                                               ; preds = %73, %72
  tail call void @free(ptr noundef %33) #14
  br label %91

91:                                               ; preds = %90, %24
  %92 = phi ptr [ %51, %90 ], [ %26, %24 ]
  %93 = getelementptr inbounds i8, ptr %92, i64 16
  store i32 1, ptr %93, align 16, !tbaa !49
  %94 = getelementptr inbounds i8, ptr %92, i64 64
  br label %95

95:                                               ; preds = %85, %59, %42, %36, %53, %79, %91
  %96 = phi ptr [ %94, %91 ], [ null, %36 ], [ null, %53 ], [ null, %79 ], [ null, %42 ], [ null, %59 ], [ null, %85 ]
  %97 = icmp eq ptr %96, null
  br i1 %97, label %98, label %106

98:                                               ; preds = %95
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %6) #14
  %99 = call i32 @TVMFFIErrorCreate(ptr noundef nonnull @raise_memory_error.kind, ptr noundef nonnull @raise_memory_error.nothing, ptr noundef nonnull @raise_memory_error.nothing, ptr noundef nonnull %6) #14
  %100 = icmp eq i32 %99, 0
  br i1 %100, label %101, label %105

101:                                              ; preds = %98
  %102 = load ptr, ptr %6, align 8, !tbaa !7
  call void @TVMFFIErrorSetRaised(ptr noundef %102) #14
  %103 = load ptr, ptr %6, align 8, !tbaa !7
  %104 = call i32 @TVMFFIObjectDecRef(ptr noundef %103) #14
  br label %105

105:                                              ; preds = %98, %101
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %6) #14
  br label %106

106:                                              ; preds = %105, %95
  ret ptr %96
}

; Function Attrs: mustprogress nofree norecurse nosync nounwind willreturn memory(argmem: write) uwtable
define internal noundef i32 @release_scratch(i32 %0, i32 %1, ptr nocapture noundef writeonly %2) #3 {
  %4 = getelementptr inbounds i8, ptr %2, i64 -48
  store i32 0, ptr %4, align 16, !tbaa !49
  ret i32 0
}

; Function Attrs: mustprogress nocallback nofree nosync nounwind willreturn memory(argmem: readwrite)
declare void @llvm.lifetime.end.p0(i64 immarg, ptr nocapture) #2

; Function Attrs: nounwind
declare i32 @pthread_mutex_lock(ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @pthread_cond_broadcast(ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @pthread_mutex_unlock(ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @sched_yield() local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @sched_getcpu() local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @__sched_cpucount(i64 noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @sigfillset(ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @pthread_sigmask(i32 noundef, ptr noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @pthread_create(ptr noundef, ptr noundef, ptr noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: noreturn nounwind uwtable
define internal noundef ptr @worker_main(ptr noundef %0) #5 {
  %2 = alloca %struct.timespec, align 8
  %3 = alloca %struct.timespec, align 8
  %4 = getelementptr inbounds i8, ptr %3, i64 8
  %5 = getelementptr inbounds i8, ptr %2, i64 8
  %6 = ptrtoint ptr %0 to i64
  br label %7

7:                                                ; preds = %71, %1
  call void @llvm.lifetime.start.p0(i64 16, ptr nonnull %3) #14
  %8 = call i32 @clock_gettime(i32 noundef 1, ptr noundef nonnull %3) #14
  %9 = load i64, ptr %3, align 8, !tbaa !58
  %10 = mul nsw i64 %9, 1000000000
  %11 = load i64, ptr %4, align 8, !tbaa !60
  call void @llvm.lifetime.end.p0(i64 16, ptr nonnull %3) #14
  %12 = add i64 %11, 1000000
  %13 = add i64 %12, %10
  %14 = load atomic ptr, ptr %0 seq_cst, align 8, !tbaa !42
  %15 = icmp eq ptr %14, null
  br i1 %15, label %16, label %27

16:                                               ; preds = %7, %23
  call void @llvm.lifetime.start.p0(i64 16, ptr nonnull %2) #14
  %17 = call i32 @clock_gettime(i32 noundef 1, ptr noundef nonnull %2) #14
  %18 = load i64, ptr %2, align 8, !tbaa !58
  %19 = mul nsw i64 %18, 1000000000
  %20 = load i64, ptr %5, align 8, !tbaa !60
  %21 = add nsw i64 %19, %20
  call void @llvm.lifetime.end.p0(i64 16, ptr nonnull %2) #14
  %22 = icmp slt i64 %21, %13
  br i1 %22, label %23, label %27

23:                                               ; preds = %16
  %24 = call i32 @sched_yield() #14
  %25 = load atomic ptr, ptr %0 seq_cst, align 8, !tbaa !42
  %26 = icmp eq ptr %25, null
  br i1 %26, label %16, label %27, !llvm.loop !61

27:                                               ; preds = %16, %23, %7
  %28 = load atomic ptr, ptr %0 seq_cst, align 8, !tbaa !42
  %29 = icmp eq ptr %28, null
  br i1 %29, label %30, label %53

30:                                               ; preds = %27
  %31 = load ptr, ptr @pool, align 8, !tbaa !7
  %32 = getelementptr inbounds i8, ptr %31, i64 24
  %33 = call i32 @pthread_mutex_lock(ptr noundef nonnull %32) #14
  %34 = load ptr, ptr @pool, align 8, !tbaa !7
  %35 = getelementptr inbounds i8, ptr %34, i64 4
  %36 = atomicrmw add ptr %35, i32 1 seq_cst, align 4
  %37 = load atomic ptr, ptr %0 seq_cst, align 8, !tbaa !42
  %38 = icmp eq ptr %37, null
  br i1 %38, label %39, label %46

39:                                               ; preds = %30, %39
  %40 = load ptr, ptr @pool, align 8, !tbaa !7
  %41 = getelementptr inbounds i8, ptr %40, i64 64
  %42 = getelementptr inbounds i8, ptr %40, i64 24
  %43 = call i32 @pthread_cond_wait(ptr noundef nonnull %41, ptr noundef nonnull %42) #14
  %44 = load atomic ptr, ptr %0 seq_cst, align 8, !tbaa !42
  %45 = icmp eq ptr %44, null
  br i1 %45, label %39, label %46, !llvm.loop !62

46:                                               ; preds = %39, %30
  %47 = load ptr, ptr @pool, align 8, !tbaa !7
  %48 = getelementptr inbounds i8, ptr %47, i64 4
  %49 = atomicrmw sub ptr %48, i32 1 seq_cst, align 4
  %50 = load ptr, ptr @pool, align 8, !tbaa !7
  %51 = getelementptr inbounds i8, ptr %50, i64 24
  %52 = call i32 @pthread_mutex_unlock(ptr noundef nonnull %51) #14
  br label %53

53:                                               ; preds = %46, %27
  %54 = atomicrmw xchg ptr %0, i64 0 seq_cst, align 64
  %55 = inttoptr i64 %54 to ptr
  %56 = load ptr, ptr @pool, align 8, !tbaa !7
  %57 = getelementptr inbounds i8, ptr %56, i64 256
  %58 = ptrtoint ptr %57 to i64
  %59 = sub i64 %6, %58
  %60 = lshr exact i64 %59, 6
  %61 = trunc i64 %60 to i32
  %62 = add nsw i32 %61, 1
  %63 = getelementptr inbounds i8, ptr %55, i64 16
  %64 = load ptr, ptr %63, align 8, !tbaa !37
  %65 = getelementptr inbounds i8, ptr %55, i64 24
  %66 = load ptr, ptr %65, align 8, !tbaa !39
  %67 = call i32 %64(i32 noundef %62, ptr noundef %55, ptr noundef %66) #14
  %68 = icmp eq i32 %67, 0
  br i1 %68, label %71, label %69

69:                                               ; preds = %53
  %70 = getelementptr inbounds i8, ptr %55, i64 44
  store atomic i32 1, ptr %70 seq_cst, align 4, !tbaa !45
  br label %71

71:                                               ; preds = %53, %69
  %72 = getelementptr inbounds i8, ptr %55, i64 40
  %73 = atomicrmw sub ptr %72, i32 1 seq_cst, align 8
  br label %7, !llvm.loop !63
}

; Function Attrs: nounwind
declare i32 @sched_getaffinity(i32 noundef, i64 noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @getpid() local_unnamed_addr #4

; Function Attrs: mustprogress nocallback nofree nounwind willreturn memory(argmem: write)
declare void @llvm.memset.p0.i64(ptr nocapture writeonly, i8, i64, i1 immarg) #6

; Function Attrs: nofree nounwind memory(read)
declare noundef ptr @getenv(ptr nocapture noundef) local_unnamed_addr #7

declare i32 @dl_iterate_phdr(ptr noundef, ptr noundef) local_unnamed_addr #1

; Function Attrs: mustprogress nofree nounwind willreturn memory(read, argmem: readwrite, inaccessiblemem: none) uwtable
define internal range(i32 0, 2) i32 @note_openmp(ptr nocapture noundef readonly %0, i64 %1, ptr nocapture noundef %2) #8 {
  %4 = getelementptr inbounds i8, ptr %0, i64 8
  %5 = load ptr, ptr %4, align 8, !tbaa !64
  %6 = tail call ptr @strstr(ptr noundef nonnull dereferenceable(1) %5, ptr noundef nonnull dereferenceable(1) @.str.4) #16
  %7 = icmp eq ptr %6, null
  br i1 %7, label %8, label %14

8:                                                ; preds = %3
  %9 = tail call ptr @strstr(ptr noundef nonnull dereferenceable(1) %5, ptr noundef nonnull dereferenceable(1) @.str.5) #16
  %10 = icmp eq ptr %9, null
  br i1 %10, label %11, label %14

11:                                               ; preds = %8
  %12 = tail call ptr @strstr(ptr noundef nonnull dereferenceable(1) %5, ptr noundef nonnull dereferenceable(1) @.str.6) #16
  %13 = icmp eq ptr %12, null
  br i1 %13, label %20, label %14

14:                                               ; preds = %11, %8, %3
  %15 = getelementptr inbounds i8, ptr %2, i64 64
  %16 = load i32, ptr %15, align 8, !tbaa !25
  %17 = add nsw i32 %16, 1
  store i32 %17, ptr %15, align 8, !tbaa !25
  %18 = sext i32 %16 to i64
  %19 = getelementptr inbounds [8 x ptr], ptr %2, i64 0, i64 %18
  store ptr %5, ptr %19, align 8, !tbaa !7
  br label %20

20:                                               ; preds = %14, %11
  %21 = getelementptr inbounds i8, ptr %2, i64 64
  %22 = load i32, ptr %21, align 8, !tbaa !25
  %23 = icmp eq i32 %22, 8
  %24 = zext i1 %23 to i32
  ret i32 %24
}

; Function Attrs: nounwind
declare ptr @dlopen(ptr noundef, i32 noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @dlclose(ptr noundef) local_unnamed_addr #4

; Function Attrs: mustprogress nofree nounwind willreturn memory(argmem: read)
declare ptr @strstr(ptr noundef, ptr nocapture noundef) local_unnamed_addr #9

; Function Attrs: nounwind
declare ptr @dlsym(ptr noundef, ptr noundef) local_unnamed_addr #4

declare i32 @pthread_cond_wait(ptr noundef, ptr noundef) local_unnamed_addr #1

; Function Attrs: nounwind
declare i32 @clock_gettime(i32 noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: mustprogress nocallback nofree nounwind willreturn memory(argmem: readwrite)
declare void @llvm.memcpy.p0.p0.i64(ptr noalias nocapture writeonly, ptr noalias nocapture readonly, i64, i1 immarg) #10

; Function Attrs: nounwind
declare i32 @pthread_setaffinity_np(i64 noundef, i64 noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare ptr @pthread_getspecific(i32 noundef) local_unnamed_addr #4

; Function Attrs: mustprogress nofree nounwind willreturn allockind("alloc,uninitialized,aligned") allocsize(1) memory(inaccessiblemem: readwrite)
declare noalias noundef ptr @aligned_alloc(i64 allocalign noundef, i64 noundef) local_unnamed_addr #11

; Function Attrs: nounwind
declare i32 @pthread_setspecific(i32 noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: mustprogress nounwind willreturn allockind("free") memory(argmem: readwrite, inaccessiblemem: readwrite)
declare void @free(ptr allocptr nocapture noundef) local_unnamed_addr #12

declare i32 @pthread_once(ptr noundef, ptr noundef) local_unnamed_addr #1

; Function Attrs: nounwind uwtable
define internal void @set_up_process() #0 {
  %1 = load ptr, ptr @process, align 8, !tbaa !7
  %2 = getelementptr inbounds i8, ptr %1, i64 8
  %3 = tail call i32 @pthread_key_create(ptr noundef nonnull %2, ptr noundef nonnull @free_scratch) #14
  %4 = icmp eq i32 %3, 0
  br i1 %4, label %5, label %9

5:                                                ; preds = %0
  %6 = tail call i32 @__register_atfork(ptr noundef null, ptr noundef null, ptr noundef nonnull @after_fork, ptr noundef null) #14
  %7 = icmp eq i32 %6, 0
  %8 = zext i1 %7 to i32
  br label %9

9:                                                ; preds = %5, %0
  %10 = phi i32 [ 0, %0 ], [ %8, %5 ]
  %11 = load ptr, ptr @process, align 8, !tbaa !7
  %12 = getelementptr inbounds i8, ptr %11, i64 4
  store i32 %10, ptr %12, align 4, !tbaa !9
  ret void
}

; Function Attrs: nounwind
declare i32 @pthread_key_create(ptr noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind uwtable
define internal void @free_scratch(ptr noundef %0) #0 {
  %2 = icmp eq ptr %0, null
  br i1 %2, label %3, label %4

3:                                                ; preds = %4, %1
  ret void

4:                                                ; preds = %1, %4
  %5 = phi ptr [ %6, %4 ], [ %0, %1 ]
  %6 = load ptr, ptr %5, align 64, !tbaa !51
  tail call void @free(ptr noundef %5) #14
  %7 = icmp eq ptr %6, null
  br i1 %7, label %3, label %4, !llvm.loop !68
}

; Function Attrs: nounwind uwtable
define internal void @after_fork() #0 {
  %1 = load ptr, ptr @pool, align 8, !tbaa !7
  %2 = getelementptr inbounds i8, ptr %1, i64 12
  %3 = load i32, ptr %2, align 4, !tbaa !14
  %4 = icmp sgt i32 %3, 0
  br i1 %4, label %17, label %5

5:                                                ; preds = %17, %0
  %6 = phi ptr [ %1, %0 ], [ %23, %17 ]
  store atomic i32 0, ptr %6 seq_cst, align 4, !tbaa !47
  %7 = load ptr, ptr @pool, align 8, !tbaa !7
  %8 = getelementptr inbounds i8, ptr %7, i64 4
  store atomic i32 0, ptr %8 seq_cst, align 4, !tbaa !44
  %9 = load ptr, ptr @pool, align 8, !tbaa !7
  %10 = getelementptr inbounds i8, ptr %9, i64 12
  store i32 0, ptr %10, align 4, !tbaa !14
  %11 = getelementptr inbounds i8, ptr %9, i64 16
  store i32 -1, ptr %11, align 16, !tbaa !18
  %12 = getelementptr inbounds i8, ptr %9, i64 24
  %13 = tail call i32 @pthread_mutex_init(ptr noundef nonnull %12, ptr noundef null) #14
  %14 = load ptr, ptr @pool, align 8, !tbaa !7
  %15 = getelementptr inbounds i8, ptr %14, i64 64
  %16 = tail call i32 @pthread_cond_init(ptr noundef nonnull %15, ptr noundef null) #14
  ret void

17:                                               ; preds = %0, %17
  %18 = phi i64 [ %22, %17 ], [ 0, %0 ]
  %19 = phi ptr [ %23, %17 ], [ %1, %0 ]
  %20 = getelementptr inbounds i8, ptr %19, i64 256
  %21 = getelementptr inbounds [1024 x %struct.Worker], ptr %20, i64 0, i64 %18
  store atomic ptr null, ptr %21 seq_cst, align 8, !tbaa !42
  %22 = add nuw nsw i64 %18, 1
  %23 = load ptr, ptr @pool, align 8, !tbaa !7
  %24 = getelementptr inbounds i8, ptr %23, i64 12
  %25 = load i32, ptr %24, align 4, !tbaa !14
  %26 = sext i32 %25 to i64
  %27 = icmp slt i64 %22, %26
  br i1 %27, label %17, label %5, !llvm.loop !69
}

; Function Attrs: nounwind
declare i32 @pthread_mutex_init(ptr noundef, ptr noundef) local_unnamed_addr #4

; Function Attrs: nounwind
declare i32 @pthread_cond_init(ptr noundef, ptr noundef) local_unnamed_addr #4

declare i32 @TVMFFIErrorCreate(ptr noundef, ptr noundef, ptr noundef, ptr noundef) local_unnamed_addr #1

declare void @TVMFFIErrorSetRaised(ptr noundef) local_unnamed_addr #1

declare i32 @TVMFFIObjectDecRef(ptr noundef) local_unnamed_addr #1

; Function Attrs: nofree nounwind willreturn memory(argmem: read)
declare i32 @bcmp(ptr nocapture, ptr nocapture, i64) local_unnamed_addr #13

attributes #0 = { nounwind uwtable "min-legal-vector-width"="0" "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #1 = { "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #2 = { mustprogress nocallback nofree nosync nounwind willreturn memory(argmem: readwrite) }
attributes #3 = { mustprogress nofree norecurse nosync nounwind willreturn memory(argmem: write) uwtable "min-legal-vector-width"="0" "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #4 = { nounwind "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #5 = { noreturn nounwind uwtable "min-legal-vector-width"="0" "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #6 = { mustprogress nocallback nofree nounwind willreturn memory(argmem: write) }
attributes #7 = { nofree nounwind memory(read) "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #8 = { mustprogress nofree nounwind willreturn memory(read, argmem: readwrite, inaccessiblemem: none) uwtable "min-legal-vector-width"="0" "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #9 = { mustprogress nofree nounwind willreturn memory(argmem: read) "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #10 = { mustprogress nocallback nofree nounwind willreturn memory(argmem: readwrite) }
attributes #11 = { mustprogress nofree nounwind willreturn allockind("alloc,uninitialized,aligned") allocsize(1) memory(inaccessiblemem: readwrite) "alloc-family"="malloc" "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #12 = { mustprogress nounwind willreturn allockind("free") memory(argmem: readwrite, inaccessiblemem: readwrite) "alloc-family"="malloc" "no-trapping-math"="true" "stack-protector-buffer-size"="8" "target-cpu"="x86-64" "target-features"="+cmov,+cx8,+fxsr,+mmx,+sse,+sse2,+x87" "tune-cpu"="generic" }
attributes #13 = { nofree nounwind willreturn memory(argmem: read) }
attributes #14 = { nounwind }
attributes #15 = { nounwind allocsize(1) }
attributes #16 = { nounwind willreturn memory(read) }

!llvm.module.flags = !{!0, !1, !2}
!llvm.ident = !{!3}

!0 = !{i32 1, !"wchar_size", i32 4}
!1 = !{i32 8, !"PIC Level", i32 2}
!2 = !{i32 7, !"uwtable", i32 2}
!3 = !{!"clang version 19.1.7"}
!4 = !{!5, !5, i64 0}
!5 = !{!"omnipotent char", !6, i64 0}
!6 = !{!"Simple C/C++ TBAA"}
!7 = !{!8, !8, i64 0}
!8 = !{!"any pointer", !5, i64 0}
!9 = !{!10, !11, i64 4}
!10 = !{!"", !11, i64 0, !11, i64 4, !11, i64 8}
!11 = !{!"int", !5, i64 0}
!12 = !{!13, !8, i64 0}
!13 = !{!"", !8, i64 0, !11, i64 8}
!14 = !{!15, !11, i64 12}
!15 = !{!"", !5, i64 0, !5, i64 4, !11, i64 8, !11, i64 12, !11, i64 16, !5, i64 24, !5, i64 64, !16, i64 112, !5, i64 256}
!16 = !{!"", !5, i64 0}
!17 = !{!15, !11, i64 8}
!18 = !{!15, !11, i64 16}
!19 = !{!11, !11, i64 0}
!20 = !{!21, !21, i64 0}
!21 = !{!"long", !5, i64 0}
!22 = distinct !{!22, !23, !24}
!23 = !{!"llvm.loop.mustprogress"}
!24 = !{!"llvm.loop.unroll.disable"}
!25 = !{!26, !11, i64 64}
!26 = !{!"", !5, i64 0, !11, i64 64}
!27 = distinct !{!27, !23, !24}
!28 = distinct !{!28, !23, !24}
!29 = distinct !{!29, !23, !24}
!30 = distinct !{!30, !23, !24}
!31 = distinct !{!31, !23, !24}
!32 = !{i64 0, i64 128, !4}
!33 = !{!34, !21, i64 8}
!34 = !{!"", !5, i64 0, !21, i64 8}
!35 = distinct !{!35, !23, !24}
!36 = !{!13, !11, i64 8}
!37 = !{!38, !8, i64 16}
!38 = !{!"", !13, i64 0, !8, i64 16, !8, i64 24, !5, i64 32, !5, i64 36, !5, i64 40, !5, i64 44}
!39 = !{!38, !8, i64 24}
!40 = !{!38, !5, i64 40}
!41 = !{!38, !11, i64 8}
!42 = !{!34, !5, i64 0}
!43 = distinct !{!43, !23, !24}
!44 = !{!15, !5, i64 4}
!45 = !{!38, !5, i64 44}
!46 = distinct !{!46, !23, !24}
!47 = !{!15, !5, i64 0}
!48 = !{!10, !11, i64 8}
!49 = !{!50, !11, i64 16}
!50 = !{!"Scratch", !8, i64 0, !21, i64 8, !11, i64 16}
!51 = !{!50, !8, i64 0}
!52 = distinct !{!52, !23, !24}
!53 = !{!38, !5, i64 36}
!54 = !{!38, !5, i64 32}
!55 = distinct !{!55, !23, !24}
!56 = distinct !{!56, !23, !24}
!57 = !{!50, !21, i64 8}
!58 = !{!59, !21, i64 0}
!59 = !{!"timespec", !21, i64 0, !21, i64 8}
!60 = !{!59, !21, i64 8}
!61 = distinct !{!61, !23, !24}
!62 = distinct !{!62, !23, !24}
!63 = distinct !{!63, !24}
!64 = !{!65, !8, i64 8}
!65 = !{!"dl_phdr_info", !21, i64 0, !8, i64 8, !8, i64 16, !66, i64 24, !67, i64 32, !67, i64 40, !21, i64 48, !8, i64 56}
!66 = !{!"short", !5, i64 0}
!67 = !{!"long long", !5, i64 0}
!68 = distinct !{!68, !23, !24}
!69 = distinct !{!69, !23, !24}
