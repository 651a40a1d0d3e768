-- One atomic step on one job: see Store.sync. It guards the write, and holds no policy.
-- KEYS: head (a hash of versions and times), rows (a hash), log (a list of "cursor\nrows")
-- Returns "outcome now_ms resumed_ms cursor whole\n", followed by the rows that the caller has missed.
local head, rows, log = KEYS[1], KEYS[2], KEYS[3]
local cursor, promise_ms, sender = unpack(ARGV, 1, 3)
local lines, flags, ttl_ms, log_entries, log_bytes, channel, hint, waiting_since_ms, turn_ms = unpack(ARGV, 4)
local REFUSED, WRITTEN, DEFERRED = 0, 1, 2

local function integer(number)
  return string.format('%.0f', number)
end

local function flagged(flag)
  return lines and string.find(flags, flag, 1, true)
end

if flagged('e') then redis.call('DEL', head, rows, log) end
-- Redis does not undo a script that fails halfway, so a key of another type must show before anything is written.
redis.call('HMGET', rows, '')
redis.call('LLEN', log)

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local state = redis.call('HMGET', head, 'cursor', 'guarded', 'promised', 'resumed', 'log_bytes', 'has_rows', 'turn')
local latest, guarded, resumed = state[1], tonumber(state[2]) or 0, state[4] or '0'
local turn_since, turn_until, turn_holder = string.match(state[7] or '', '^(%d+) (%d+) (.+)$')
if latest and not (latest:find('^%d+:%d+%.%d+$') and resumed:find('^%d+$') and tonumber(state[3]) and tonumber(state[5])) then
  return redis.error_reply('WRONGTYPE The head holds values that no lighthouse wrote')
end

local function answer(outcome, whole, missed)
  return outcome .. ' ' .. integer(now) .. ' ' .. resumed .. ' ' .. (latest or '') .. ' ' .. whole .. '\n' .. missed
end

local function version_of(text)
  return tonumber(string.match(text or '', '^%d+')) or 0
end

-- The writes after the cursor, or nil if the log does not hold the very write that gave it.
local function since_cursor()
  local count = version_of(latest) - version_of(cursor)
  if count <= 0 or count >= redis.call('LLEN', log) then return nil end
  local entries = redis.call('LRANGE', log, -count - 1, -1)
  if string.sub(entries[1], 1, #cursor + 1) ~= cursor .. '\n' then return nil end
  local missed = {}
  for index = 2, #entries do
    missed[index - 1] = string.sub(entries[index], string.find(entries[index], '\n', 1, true) + 1)
  end
  return table.concat(missed)
end

local function whole_job()
  local fields, whole = redis.call('HGETALL', rows), {}
  for index = 1, #fields, 2 do
    whole[#whole + 1] = fields[index] .. '\t' .. fields[index + 1] .. '\n'
  end
  return table.concat(whole)
end

-- Lua's stack limits how many arguments one command can take.
local function in_batches(command, arguments)
  for first = 1, #arguments, 2000 do
    redis.call(command, rows, unpack(arguments, first, math.min(first + 1999, #arguments)))
  end
end

local function write_rows()
  local sets, deletes, position = {}, {}, 1
  while position <= #lines do
    local tab = string.find(lines, '\t', position, true)
    local stop = string.find(lines, '\n', tab, true)
    local key = string.sub(lines, position, tab - 1)
    if stop == tab + 1 then
      deletes[#deletes + 1] = key
    else
      sets[#sets + 1] = key
      sets[#sets + 1] = string.sub(lines, tab + 1, stop - 1)
    end
    position = stop + 1
  end
  in_batches('HSET', sets)
  in_batches('HDEL', deletes)
end

local function write_log()
  local entry = latest .. '\n' .. lines
  local length = redis.call('RPUSH', log, entry)
  local bytes = (length > 1 and tonumber(state[5]) or 0) + #entry
  while length > tonumber(log_entries) or (bytes > tonumber(log_bytes) and length > 1) do
    length, bytes = length - 1, bytes - #redis.call('LPOP', log)
  end
  return bytes
end

-- Eviction takes one key at a time. A job without its rows is lost as a whole, so that an instance restores it.
if state[6] == '1' and redis.call('EXISTS', rows) == 0 then
  latest, guarded, turn_holder = nil, 0, nil
end

local missed = ''
if not latest then
  if cursor ~= '' or not lines then return answer(REFUSED, 1, '') end
  redis.call('DEL', head, rows, log)
else
  if now > tonumber(state[3]) then resumed = integer(now) end
  if cursor ~= latest then missed = since_cursor() end
end

local promised = integer(now + promise_ms)
local others_turn = turn_holder and turn_holder ~= sender and now < tonumber(turn_until)
local turn = others_turn and state[7] or ''
local deferred = others_turn and flagged('g')
local seconds, microseconds = string.match(cursor, ':(%d+)%.(%d+)$')
local late = flagged('t') and seconds and cursor ~= latest and now > seconds * 1000 + microseconds / 1000 + promise_ms
if not missed or not lines or guarded > version_of(cursor) or late or deferred then
  if turn_ms and (not others_turn or tonumber(waiting_since_ms) < tonumber(turn_since)) then
    turn, deferred = waiting_since_ms .. ' ' .. integer(now + turn_ms) .. ' ' .. sender, false
  end
  redis.call('HSET', head, 'promised', promised, 'resumed', resumed, 'turn', turn)
  return answer(deferred and DEFERRED or REFUSED, missed and 0 or 1, missed or whole_job())
end

-- The time in a cursor tells this write from another that got the same version after a failover.
local version = version_of(latest) + 1
latest = integer(version) .. ':' .. time[1] .. '.' .. time[2]
if flagged('g') then guarded = version end
if flagged('r') then resumed = integer(now) end
write_rows()
redis.call('HSET', head, 'cursor', latest, 'guarded', integer(guarded), 'promised', promised, 'resumed', resumed,
  'log_bytes', integer(write_log()), 'has_rows', redis.call('EXISTS', rows), 'turn', turn)
for _, key in ipairs(KEYS) do
  redis.call('PEXPIRE', key, ttl_ms)
end
-- The write stands even if an ACL forbids the channel.
if flagged('h') then redis.pcall('PUBLISH', channel, sender .. ' ' .. hint) end
return answer(WRITTEN, 0, missed)
