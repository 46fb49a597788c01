; Runs a record's steps on a work-stealing thread pool.
;
; The thread that calls @run is worker 0. For each step it gives every worker a range of parts. A worker takes parts
; from the front of its own range, and then steals from the back of the others', so one that is asleep or has lost its
; core delays nobody. A worker reads a step only while it holds one of its parts, and the caller waits for those alone:
; a record may be freed as soon as @run returns.
;
; Two pairs of release and acquire order all of memory, on ARM too. Dealing a range and claiming a part of it publish the
; step and its inputs. Adding to the parts that are done and reading their count publish its results. Neither orders the
; fetching of instructions, so a thread calls @refetch before it runs a kernel that another may have loaded.

; kernel, table of addresses, parts
%step = type { ptr, ptr, i64 }
; pool, steps, their count, stamps or null, a loop's counter or null, the counter's end, when @run last paused or 0
%replay = type { ptr, ptr, i64, ptr, ptr, i64, i64 }
; range (its end in the high half, its front in the low), asleep, lock, pool, number, patience; padded to cache lines of its own
%worker = type { i64, i64, ptr, ptr, i64, i64, [10 x i64] }
; taken, size, step; then the parts that are done; then the workers
%pool = type { i64, i64, ptr, [13 x i64], i64, [15 x i64], [0 x %worker] }

declare i32 @acquire_lock(ptr, i32)
declare void @release_lock(ptr)

; Runs the steps from a given one on. In a loop it then goes round, until the counter reaches its end.
;
; It returns -1 when all is done. Otherwise it has paused between two steps, and returns the number of the next. It
; pauses once %stop is set and, if it is %sliced, at the end of a time slice.
define i32 @run(ptr %replay, ptr %stop, i32 %narrow_first, i32 %sliced) nounwind {
entry:
  %first = zext i32 %narrow_first to i64
  %now = alloca i64
  %steps_at = getelementptr %replay, ptr %replay, i64 0, i32 1
  %count_at = getelementptr %replay, ptr %replay, i64 0, i32 2
  %stamps_at = getelementptr %replay, ptr %replay, i64 0, i32 3
  %paused_at = getelementptr %replay, ptr %replay, i64 0, i32 6
  %pool = load ptr, ptr %replay
  %steps = load ptr, ptr %steps_at
  %count = load i64, ptr %count_at
  %stamps = load ptr, ptr %stamps_at
  %is_sliced = icmp ne i32 %sliced, 0
  %is_timed = icmp ne ptr %stamps, null
  %is_empty = icmp eq i64 %count, 0
  br i1 %is_empty, label %done, label %begin
begin:
  call void @refetch()
  %deadline = call i64 @begin_slice(ptr %paused_at)
  br i1 %is_timed, label %look, label %start
look:
  call void @stamp(ptr %now)
  br label %start
start:
  %number = phi i64 [%first, %begin], [%first, %look], [%next, %check_slice], [%next, %check_clock]
  %step = getelementptr %step, ptr %steps, i64 %number
  br i1 %is_timed, label %timed, label %untimed
timed:
  ; A step starts when the one before it ends, which saves reading the clock twice.
  %start_stamp = getelementptr [2 x i64], ptr %stamps, i64 %number, i64 0
  %end_stamp = getelementptr [2 x i64], ptr %stamps, i64 %number, i64 1
  %started = load i64, ptr %now
  store i64 %started, ptr %start_stamp
  call void @dispatch(ptr %pool, ptr %step)
  call void @stamp(ptr %now)
  %ended = load i64, ptr %now
  store i64 %ended, ptr %end_stamp
  br label %finished
untimed:
  call void @dispatch(ptr %pool, ptr %step)
  br label %finished
finished:
  %following = add i64 %number, 1
  %is_last = icmp eq i64 %following, %count
  br i1 %is_last, label %iterate, label %check_stop
iterate:
  %goes_round = call i1 @advance_counter(ptr %replay)
  br i1 %goes_round, label %check_stop, label %done
check_stop:
  %next = phi i64 [%following, %finished], [0, %iterate]
  %flag = load atomic i8, ptr %stop monotonic, align 1
  %is_stopped = icmp ne i8 %flag, 0
  br i1 %is_stopped, label %pause, label %check_slice
check_slice:
  br i1 %is_sliced, label %check_clock, label %start
check_clock:
  %time = call i64 @milliseconds()
  %is_due = icmp uge i64 %time, %deadline
  br i1 %is_due, label %end_slice, label %start
end_slice:
  store i64 %time, ptr %paused_at
  br label %pause
pause:
  %narrow_next = trunc i64 %next to i32
  ret i32 %narrow_next
done:
  ret i32 -1
}

; Returns when the time slice ends. A slice is 10 ms. If Python's other threads kept the GIL during the last pause, it
; is 32 times that pause, up to 250 ms, so that pauses take a small share of the run.
define internal i64 @begin_slice(ptr %paused_at) nounwind {
  %now = call i64 @milliseconds()
  %paused = load i64, ptr %paused_at
  store i64 0, ptr %paused_at
  %is_first = icmp eq i64 %paused, 0
  %since = select i1 %is_first, i64 %now, i64 %paused
  %pause = sub i64 %now, %since
  %scaled = mul i64 %pause, 32
  %is_short = icmp ult i64 %scaled, 10
  %raised = select i1 %is_short, i64 10, i64 %scaled
  %is_long = icmp ugt i64 %raised, 250
  %slice = select i1 %is_long, i64 250, i64 %raised
  %deadline = add i64 %now, %slice
  ret i64 %deadline
}

; Returns whether there is a loop, with another iteration to run.
define internal i1 @advance_counter(ptr %replay) nounwind {
entry:
  %counter_at = getelementptr %replay, ptr %replay, i64 0, i32 4
  %end_at = getelementptr %replay, ptr %replay, i64 0, i32 5
  %counter = load ptr, ptr %counter_at
  %is_loop = icmp ne ptr %counter, null
  br i1 %is_loop, label %advance, label %exit
advance:
  %number = load i32, ptr %counter
  %next = add i32 %number, 1
  store i32 %next, ptr %counter
  %wide_end = load i64, ptr %end_at
  %end = trunc i64 %wide_end to i32
  %goes_round = icmp ne i32 %next, %end
  ret i1 %goes_round
exit:
  ret i1 false
}

; While another run has the pool, this one works alone.
define internal void @dispatch(ptr %pool, ptr %step) nounwind {
entry:
  %parts_at = getelementptr %step, ptr %step, i64 0, i32 2
  %parts = load i64, ptr %parts_at
  %is_shared = icmp ugt i64 %parts, 1
  br i1 %is_shared, label %ask, label %alone
ask:
  %was_taken = atomicrmw xchg ptr %pool, i64 1 acquire
  %is_ours = icmp eq i64 %was_taken, 0
  br i1 %is_ours, label %publish, label %alone
alone:
  call void @call(ptr %step, i64 0, i64 1)
  ret void
publish:
  %size_at = getelementptr %pool, ptr %pool, i64 0, i32 1
  %step_at = getelementptr %pool, ptr %pool, i64 0, i32 2
  %done_at = getelementptr %pool, ptr %pool, i64 0, i32 4
  %size = load i64, ptr %size_at
  store ptr %step, ptr %step_at
  store atomic i64 0, ptr %done_at monotonic, align 8
  br label %deal
deal:
  %number = phi i64 [0, %publish], [%next, %dealt]
  %first = phi i64 [0, %publish], [%end, %dealt]
  %next = add i64 %number, 1
  %scaled = mul i64 %parts, %next
  %rounded = add i64 %scaled, %size
  %ceiling = sub i64 %rounded, 1
  %end = udiv i64 %ceiling, %size
  %high = shl i64 %end, 32
  %range = or i64 %high, %first
  %worker = getelementptr %pool, ptr %pool, i64 0, i32 6, i64 %number
  store atomic i64 %range, ptr %worker release, align 8
  %has_parts = icmp ult i64 %first, %end
  br i1 %has_parts, label %rouse, label %dealt
rouse:
  call void @wake(ptr %worker)
  br label %dealt
dealt:
  %is_last = icmp eq i64 %next, %size
  br i1 %is_last, label %join, label %deal
join:
  call void @take_all(ptr %pool, i64 0)
  br label %wait
wait:
  %spins = phi i64 [1, %join], [%more_spins, %idle]
  %done = load atomic i64, ptr %done_at acquire, align 8
  %is_done = icmp eq i64 %done, %parts
  br i1 %is_done, label %exit, label %idle
idle:
  call void @idle(i64 %spins)
  %more_spins = add i64 %spins, 1
  br label %wait
exit:
  store atomic i64 0, ptr %pool release, align 8
  ret void
}

; A worker's whole life. After `patience` spins without work it sleeps on its lock.
define void @serve(ptr %worker) nounwind {
entry:
  %asleep_at = getelementptr %worker, ptr %worker, i64 0, i32 1
  %lock_at = getelementptr %worker, ptr %worker, i64 0, i32 2
  %pool_at = getelementptr %worker, ptr %worker, i64 0, i32 3
  %number_at = getelementptr %worker, ptr %worker, i64 0, i32 4
  %lock = load ptr, ptr %lock_at
  %pool = load ptr, ptr %pool_at
  %number = load i64, ptr %number_at
  %patience_at = getelementptr %worker, ptr %worker, i64 0, i32 5
  %patience = load i64, ptr %patience_at
  br label %watch
watch:
  %spins = phi i64 [1, %entry], [1, %work], [1, %sleep], [%more_spins, %idle]
  %range = load atomic i64, ptr %worker monotonic, align 8
  %has_parts = call i1 @has_parts(i64 %range)
  br i1 %has_parts, label %work, label %idle
work:
  call void @take_all(ptr %pool, i64 %number)
  br label %watch
idle:
  call void @idle(i64 %spins)
  %more_spins = add i64 %spins, 1
  %is_tired = icmp ugt i64 %spins, %patience
  br i1 %is_tired, label %sleep, label %watch
sleep:
  store atomic i64 1, ptr %asleep_at seq_cst, align 8
  call i32 @acquire_lock(ptr %lock, i32 1)
  br label %watch
}

; A worker that is just falling asleep is missed. The others do its parts, and the next step wakes it.
define internal void @wake(ptr %worker) nounwind {
entry:
  %asleep_at = getelementptr %worker, ptr %worker, i64 0, i32 1
  %asleep = load atomic i64, ptr %asleep_at acquire, align 8
  %is_awake = icmp eq i64 %asleep, 0
  br i1 %is_awake, label %exit, label %release
release:
  store atomic i64 0, ptr %asleep_at seq_cst, align 8
  %lock_at = getelementptr %worker, ptr %worker, i64 0, i32 2
  %lock = load ptr, ptr %lock_at
  call void @release_lock(ptr %lock)
  br label %exit
exit:
  ret void
}

define internal void @take_all(ptr %pool, i64 %own) nounwind {
entry:
  %size_at = getelementptr %pool, ptr %pool, i64 0, i32 1
  %step_at = getelementptr %pool, ptr %pool, i64 0, i32 2
  %done_at = getelementptr %pool, ptr %pool, i64 0, i32 4
  %size = load i64, ptr %size_at
  br label %visit
visit:
  %number = phi i64 [%own, %entry], [%next, %leave]
  %worker = getelementptr %pool, ptr %pool, i64 0, i32 6, i64 %number
  %is_own = icmp eq i64 %number, %own
  %change = select i1 %is_own, i64 1, i64 -4294967296
  br label %look
look:
  %seen = load atomic i64, ptr %worker monotonic, align 8
  %may_have_parts = call i1 @has_parts(i64 %seen)
  br i1 %may_have_parts, label %claim, label %leave
claim:
  %range = atomicrmw add ptr %worker, i64 %change acquire
  %is_claimed = call i1 @has_parts(i64 %range)
  br i1 %is_claimed, label %work, label %leave
work:
  %front = and i64 %range, 4294967295
  %end = ashr i64 %range, 32
  %back = sub i64 %end, 1
  %part = select i1 %is_own, i64 %front, i64 %back
  %step = load ptr, ptr %step_at
  %parts_at = getelementptr %step, ptr %step, i64 0, i32 2
  %parts = load i64, ptr %parts_at
  call void @refetch()
  call void @call(ptr %step, i64 %part, i64 %parts)
  atomicrmw add ptr %done_at, i64 1 release
  br label %look
leave:
  %after = add i64 %number, 1
  %wraps = icmp eq i64 %after, %size
  %next = select i1 %wraps, i64 0, i64 %after
  %is_round = icmp eq i64 %next, %own
  br i1 %is_round, label %exit, label %visit
exit:
  ret void
}

define internal i1 @has_parts(i64 %range) nounwind {
  %front = and i64 %range, 4294967295
  %end = ashr i64 %range, 32
  %result = icmp slt i64 %front, %end
  ret i1 %result
}

define internal void @call(ptr %step, i64 %part, i64 %parts) nounwind {
  %table_at = getelementptr %step, ptr %step, i64 0, i32 1
  %kernel = load ptr, ptr %step
  %table = load ptr, ptr %table_at
  call void %kernel(ptr %table, i64 %part, i64 %parts)
  ret void
}

; Now and then a waiting thread gives up its core, which the thread that it waits for may need.
define internal void @idle(i64 %spins) nounwind {
entry:
  %phase = and i64 %spins, 127
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %yield, label %pause
yield:
  call void @yield()
  ret void
pause:
  call void @pause()
  ret void
}
