; Runs a record's steps on a team of threads.
;
; The thread that calls @run leads, from seat 0. For each step it gives every seat a range of parts. A thread takes
; parts from the front of its own range, and then from the back of the others', so a worker that is asleep or has lost
; its core delays nobody. A worker reads a step only while it holds one of its parts, and the leader waits for those
; alone: a record may be freed as soon as @run returns.

; kernel, table of addresses, parts
%step = type { ptr, ptr, i64 }
; range (its end in the high half, its front in the low), asleep, lock, team, number; padded to cache lines of its own
%seat = type { i64, i64, ptr, ptr, i64, [11 x i64] }
; taken, size, step; then the parts that are done; then the seats
%team = type { i64, i64, ptr, [13 x i64], i64, [15 x i64], [0 x %seat] }

declare i32 @acquire_lock(ptr, i32)
declare void @release_lock(ptr)

define void @run(ptr %team, ptr %steps, i64 %count, ptr %stamps) nounwind {
entry:
  %now = alloca i64
  %is_timed = icmp ne ptr %stamps, null
  br i1 %is_timed, label %look, label %test
look:
  call void @stamp(ptr %now)
  br label %test
test:
  %number = phi i64 [0, %entry], [0, %look], [%next, %finished]
  %is_over = icmp eq i64 %number, %count
  br i1 %is_over, label %exit, label %start
start:
  %step = getelementptr %step, ptr %steps, i64 %number
  %start_stamp = getelementptr [2 x i64], ptr %stamps, i64 %number, i64 0
  %end_stamp = getelementptr [2 x i64], ptr %stamps, i64 %number, i64 1
  br i1 %is_timed, label %timed, label %untimed
timed:
  ; A step starts when the one before it ends, which saves reading the clock twice.
  %started = load i64, ptr %now
  store i64 %started, ptr %start_stamp
  call void @lead(ptr %team, ptr %step)
  call void @stamp(ptr %now)
  %ended = load i64, ptr %now
  store i64 %ended, ptr %end_stamp
  br label %finished
untimed:
  call void @lead(ptr %team, ptr %step)
  br label %finished
finished:
  %next = add i64 %number, 1
  br label %test
exit:
  ret void
}

; Runs the steps once for each number from %first, which is less than %stop.
define void @count(ptr %team, ptr %steps, i64 %count, ptr %stamps, ptr %counter, i32 %first, i32 %stop) nounwind {
entry:
  br label %round
round:
  %number = phi i32 [%first, %entry], [%next, %round]
  store i32 %number, ptr %counter
  call void @run(ptr %team, ptr %steps, i64 %count, ptr %stamps)
  %next = add i32 %number, 1
  %is_over = icmp eq i32 %next, %stop
  br i1 %is_over, label %exit, label %round
exit:
  ret void
}

; While another run has the team, this one works alone.
define internal void @lead(ptr %team, ptr %step) nounwind {
entry:
  %parts_at = getelementptr %step, ptr %step, i64 0, i32 2
  %parts = load i64, ptr %parts_at
  %is_shared = icmp ugt i64 %parts, 1
  br i1 %is_shared, label %ask, label %alone
ask:
  %was_taken = atomicrmw xchg ptr %team, i64 1 acquire
  %is_ours = icmp eq i64 %was_taken, 0
  br i1 %is_ours, label %publish, label %alone
alone:
  call void @call(ptr %step, i64 0, i64 1)
  ret void
publish:
  %size_at = getelementptr %team, ptr %team, i64 0, i32 1
  %step_at = getelementptr %team, ptr %team, i64 0, i32 2
  %done_at = getelementptr %team, ptr %team, i64 0, i32 4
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
  %seat = getelementptr %team, ptr %team, i64 0, i32 6, i64 %number
  store atomic i64 %range, ptr %seat release, align 8
  %has_parts = icmp ult i64 %first, %end
  br i1 %has_parts, label %rouse, label %dealt
rouse:
  call void @wake(ptr %seat)
  br label %dealt
dealt:
  %is_last = icmp eq i64 %next, %size
  br i1 %is_last, label %join, label %deal
join:
  call void @take_all(ptr %team, i64 0)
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
  store atomic i64 0, ptr %team release, align 8
  ret void
}

; A worker's whole life. After some milliseconds without work it sleeps on its lock.
define void @serve(ptr %seat) nounwind {
entry:
  %asleep_at = getelementptr %seat, ptr %seat, i64 0, i32 1
  %lock_at = getelementptr %seat, ptr %seat, i64 0, i32 2
  %team_at = getelementptr %seat, ptr %seat, i64 0, i32 3
  %number_at = getelementptr %seat, ptr %seat, i64 0, i32 4
  %lock = load ptr, ptr %lock_at
  %team = load ptr, ptr %team_at
  %number = load i64, ptr %number_at
  br label %watch
watch:
  %spins = phi i64 [1, %entry], [1, %work], [1, %sleep], [%more_spins, %idle]
  %range = load atomic i64, ptr %seat monotonic, align 8
  %has_parts = call i1 @has_parts(i64 %range)
  br i1 %has_parts, label %work, label %idle
work:
  call void @take_all(ptr %team, i64 %number)
  br label %watch
idle:
  call void @idle(i64 %spins)
  %more_spins = add i64 %spins, 1
  %is_tired = icmp ugt i64 %spins, 100000
  br i1 %is_tired, label %sleep, label %watch
sleep:
  store atomic i64 1, ptr %asleep_at seq_cst, align 8
  call i32 @acquire_lock(ptr %lock, i32 1)
  br label %watch
}

; A worker that is just falling asleep is missed. The others do its parts, and the next step wakes it.
define internal void @wake(ptr %seat) nounwind {
entry:
  %asleep_at = getelementptr %seat, ptr %seat, i64 0, i32 1
  %asleep = load atomic i64, ptr %asleep_at acquire, align 8
  %is_awake = icmp eq i64 %asleep, 0
  br i1 %is_awake, label %exit, label %release
release:
  store atomic i64 0, ptr %asleep_at seq_cst, align 8
  %lock_at = getelementptr %seat, ptr %seat, i64 0, i32 2
  %lock = load ptr, ptr %lock_at
  call void @release_lock(ptr %lock)
  br label %exit
exit:
  ret void
}

define internal void @take_all(ptr %team, i64 %own) nounwind {
entry:
  %size_at = getelementptr %team, ptr %team, i64 0, i32 1
  %step_at = getelementptr %team, ptr %team, i64 0, i32 2
  %done_at = getelementptr %team, ptr %team, i64 0, i32 4
  %size = load i64, ptr %size_at
  br label %visit
visit:
  %number = phi i64 [%own, %entry], [%next, %leave]
  %seat = getelementptr %team, ptr %team, i64 0, i32 6, i64 %number
  %is_own = icmp eq i64 %number, %own
  %change = select i1 %is_own, i64 1, i64 -4294967296
  br label %look
look:
  %seen = load atomic i64, ptr %seat monotonic, align 8
  %may_have_parts = call i1 @has_parts(i64 %seen)
  br i1 %may_have_parts, label %claim, label %leave
claim:
  %range = atomicrmw add ptr %seat, i64 %change acquire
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
